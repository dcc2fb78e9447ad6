package machine

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A saved VM is a directory with these files and its disk. None of them says how a
// VMM is set up: that always comes from the plan of the task that restores it.
const (
	// memoryFile is the guest's memory, flat and sparse. VMMs read it under their own IDs.
	memoryFile = "memory"
	// machineFile is the state of the processors and devices, in the VMM's own format.
	machineFile = "machine"
	shapeFile   = "shape.json"

	// savedVersion is that of a VM that boots today, and balloonVersion the first with a balloon.
	savedVersion   = 2
	balloonVersion = 2
	// maxMachineSize bounds a machineFile.
	maxMachineSize = 32 << 20
	pageSize       = 4096
)

// A Shape describes a VM, by named properties. The names are stored.
type Shape map[string]string

// The properties that a restore does not compare as they are.
const (
	shapeKernel     = "guest kernel" // its release, and then its file in brackets
	shapeAgentBuild = "guest agent"
	shapeProtocol   = "agent protocol"
)

// required returns what must be the same for a saved VM to be restored. The kernel and the
// agent run from the saved memory, so the files that they were loaded from do not matter.
func (s Shape) required() Shape {
	required := Shape{shapeProtocol: "1"} // the first shapes did not name it
	maps.Copy(required, s)
	required[shapeKernel], _, _ = strings.Cut(s[shapeKernel], " (")
	delete(required, shapeAgentBuild)
	return required
}

type savedShape struct {
	Version int   `json:"version"`
	Shape   Shape `json:"shape"`
}

// Key returns a file name that only this shape has. It covers the agent's build and the
// kernel's file, so that the boot cache is made again when either is replaced.
func (s Shape) Key() string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "1 %q", s)))
}

// ReadShape returns the shape of the VM that was saved in dir.
func ReadShape(dir string) (Shape, error) {
	saved, err := readSavedShape(dir)
	return saved.Shape, err
}

func readSavedShape(dir string) (savedShape, error) {
	var saved savedShape
	data, err := os.ReadFile(filepath.Join(dir, shapeFile))
	if err == nil {
		err = versioned.Decode(data, savedVersion, &saved)
	}
	if err != nil {
		return savedShape{}, fmt.Errorf("read the snapshot's shape: %w", err)
	}
	return saved, nil
}

// CheckRestore says why this host cannot restore the VM that was saved in dir for a sandbox.
func CheckRestore(ctx context.Context, c Config, dir string) error {
	if c.Plan.Isolation == plan.Namespace {
		return Shape(nil).checkFits(dir)
	}
	factory, err := NewFactory(ctx, c)
	if err != nil {
		return err
	}
	return factory.Shape.checkFits(dir)
}

// checkFits says why the VM that was saved in dir cannot be restored with this shape.
func (s Shape) checkFits(dir string) error {
	if s == nil {
		return errors.New("the snapshot holds a VM's memory, which namespace isolation cannot restore")
	}
	saved, err := ReadShape(dir)
	if err != nil {
		return err
	}
	have, want := saved.required(), s.required()
	var differences []string
	for _, name := range slices.Sorted(maps.Keys(want)) {
		if have[name] != want[name] {
			differences = append(differences, fmt.Sprintf("its %s is %s, not %s", name, have[name], want[name]))
		}
	}
	if differences != nil {
		return fmt.Errorf("the snapshot's memory does not fit this sandbox: %s; match it, or make the snapshot again", strings.Join(differences, "; "))
	}
	return nil
}

// createSized opens a file for writing, and makes it if need be.
func createSized(path string, size int64) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := f.Truncate(size); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// copySparse copies a file of the given size over one that reads as zeros, or to a new
// one. It writes no page that is all zeros.
func copySparse(ctx context.Context, to, from string, size int64) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	return copyPages(ctx, to, source, size)
}

func copyPages(ctx context.Context, to string, source *os.File, size int64) (err error) {
	info, err := source.Stat()
	if err != nil {
		return err
	}
	if info.Size() != size {
		return fmt.Errorf("%s has %d bytes, not %d", source.Name(), info.Size(), size)
	}
	target, err := createSized(to, size)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, target.Close()) }()
	return copyData(ctx, target, source, size)
}

// copyData writes the pages of source that are not all zeros, in order.
func copyData(ctx context.Context, target io.WriterAt, source *os.File, size int64) (err error) {
	// Reserved blocks that have been read ahead would count as data.
	_ = unix.Fadvise(int(source.Fd()), 0, 0, unix.FADV_RANDOM)
	buf := make([]byte, 1<<20)
	for at, end := int64(0), int64(0); at < size; {
		if at == end {
			at, err = source.Seek(at, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) {
				return nil
			}
			if err != nil {
				return err
			}
			end, err = source.Seek(at, unix.SEEK_HOLE)
			if err != nil {
				return err
			}
		}
		chunk := buf[:max(0, min(int64(len(buf)), end-at, size-at))]
		if _, err := source.ReadAt(chunk, at); err != nil {
			return err
		}
		if err := writePages(target, chunk, at); err != nil {
			return err
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		at += int64(len(chunk))
	}
	return nil
}

var zeroPage [pageSize]byte

// writePages writes the runs of pages in data that are not all zeros.
func writePages(w io.WriterAt, data []byte, at int64) error {
	for run, i := 0, 0; run < len(data); i += pageSize {
		start := min(i, len(data))
		page := data[start:min(start+pageSize, len(data))]
		if !bytes.Equal(page, zeroPage[:len(page)]) {
			continue
		}
		if _, err := w.WriteAt(data[run:start], at+int64(run)); err != nil {
			return err
		}
		run = i + pageSize
	}
	return nil
}
