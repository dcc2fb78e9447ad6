package transfer

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// incomingDir is in a host volume. A task's files wait there until all have arrived.
const incomingDir = sandbox.IncomingPrefix

// A writableVolume is a directory of the host that the sandbox has a copy of. It takes
// back no link that leads out of it, so nothing that the workload made can lead a reader elsewhere.
type writableVolume struct {
	plan.Volume
	lock *os.File // until this process ends
	sent tree     // as the guest got it
}

// A tree describes all that is in a volume, by name.
type tree map[string]entry

type entry struct {
	kind byte // as in a tar archive
	// content is a link's target, or the SHA-256 of a regular file that has been read.
	content string
	size    int64 // of a regular file
	// These are set only in a followed copy. A private file or directory is closed to all but its owner.
	executable, private bool
}

// entryOf describes an entry of an archive that the host has made.
func entryOf(header *tar.Header, content io.Reader) (entry, error) {
	if header.Typeflag != tar.TypeReg {
		return entry{kind: header.Typeflag, content: header.Linkname}, nil
	}
	digest := record.NewDigest(header.Name)
	_, err := io.Copy(digest, content)
	return entry{kind: tar.TypeReg, content: digest.File().SHA256, size: header.Size}, err
}

func (e entry) isDir() bool { return e.kind == tar.TypeDir }

func (e entry) isSpecial() bool {
	return e.kind != tar.TypeReg && e.kind != tar.TypeSymlink && !e.isDir()
}

func (t *Transfer) sendVolumes(ctx context.Context, guest *wire.Client) error {
	for _, v := range t.config.Plan.HostVolumes {
		var err error
		if v.Writable && t.config.SaveAs == nil { // a set-up is not the task, and writes nothing back
			err = t.sendWritable(ctx, guest, v)
		} else {
			err = t.send(ctx, guest, v.Destination, sandbox.VolumeCopy(v).Open)
		}
		if err != nil {
			return fmt.Errorf("copy files to %s: %w", v.Destination, err)
		}
	}
	return nil
}

func (t *Transfer) sendWritable(ctx context.Context, guest *wire.Client, volume plan.Volume) error {
	v, err := t.lockVolume(volume)
	if err != nil {
		return err
	}
	source, err := sandbox.VolumeCopy(volume).Open()
	if err != nil {
		return err
	}
	defer source.Close()
	v.sent = tree{}
	files := 0
	return sendAndRead(ctx, guest, &t.config, source, v.Destination, func(name string, header *tar.Header, content io.Reader) (err error) {
		switch {
		case header.Typeflag != tar.TypeReg:
		case files == workspace.MaxFiles:
			return fmt.Errorf("a writable volume may have at most %d files", workspace.MaxFiles)
		case !workspace.IsPlain(name):
			return fmt.Errorf("%.200q has no plain name, so the volume could not be written back: rename it, or set read_only = true", name)
		default:
			files++
		}
		v.sent[name], err = entryOf(header, content)
		return err
	})
}

// lockVolume makes this sandbox a volume's only writer. The lock lasts through a reset.
func (t *Transfer) lockVolume(volume plan.Volume) (*writableVolume, error) {
	if i := slices.IndexFunc(t.volumes, func(v *writableVolume) bool { return v.Volume == volume }); i >= 0 {
		return t.volumes[i], nil
	}
	lock, err := sandbox.VolumeCopy(volume).OpenWithin()
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		_ = lock.Close()
		return nil, fmt.Errorf("a volume has one writer at a time, and another task has %s: %w", volume.HostPath, err)
	}
	v := &writableVolume{Volume: volume, lock: lock}
	t.volumes = append(t.volumes, v)
	return v, v.withRoot(func(root *os.Root) error { return root.RemoveAll(incomingDir) })
}

func (v *writableVolume) withRoot(use func(*os.Root) error) error {
	root, err := os.OpenRoot(tartree.Path(v.lock))
	if err != nil {
		return err
	}
	defer root.Close()
	return use(root)
}

func (v *writableVolume) writeBack(ctx context.Context, guest *wire.Client, limit plan.Size, result *record.Result) error {
	return v.withRoot(func(root *os.Root) error {
		ignoreNone := func(string) bool { return false }
		return destination{root: root, incoming: incomingDir}.writeBack(ctx, guest, v.Destination, v.sent, ignoreNone, limit, result)
	})
}
