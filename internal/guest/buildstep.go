package guest

import (
	"bytes"
	"context"
	"encoding/pem"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/overlay"
	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/guest/keystore"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A buildStep is what a sandbox had written when a step of a build began in it. All of that
// is Paddock's own, and no part of the image.
type buildStep struct {
	before    map[string]unix.Statx_t // by absolute path
	scratch   []string
	authority []byte // the sandbox's own in DER, if it has added one
}

// asRoot is asUser for the operations of a build.
func (w *workload) asRoot(f func() error) error {
	if w.user.UID != 0 {
		return wire.Permission.Errorf("only a task that runs as root can be a step of a build")
	}
	return w.asUser("", func(*actingUser) error { return f() })
}

// beginStep serves interact.BeginStep.
func (h *interactServer) beginStep(ctx context.Context, req interact.Step) (wire.None, error) {
	w, step := h.workload(), &buildStep{before: map[string]unix.Statx_t{}}
	err := w.asRoot(func() error {
		step.scratch = existing(req.Scratch...)
		if extra, err := readFile(extraFile); err == nil {
			step.authority, _ = firstAuthority(extra) // which trust has read
		}
		return nil
	})
	if err != nil {
		return wire.None{}, err
	}
	err = walkUpper(ctx, func(name string, f *os.File, _ fs.FileInfo) (err error) {
		step.before[name], err = statx(f)
		return err
	})
	w.step.Store(step)
	return wire.None{}, err
}

func statx(f *os.File) (stat unix.Statx_t, err error) {
	err = unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat)
	return stat, os.NewSyscallError("statx", err)
}

// walkUpper visits all that the sandbox has written, by absolute path.
func walkUpper(ctx context.Context, visit tartree.Visitor) error {
	upper, err := os.Open(agent.UpperDir)
	if err != nil {
		return err
	}
	defer upper.Close()
	return tartree.Walk(ctx, upper, func(name string, f *os.File, info fs.FileInfo) error { return visit(path.Join("/", name), f, info) })
}

// narrow reduces a diff to what the step itself has done, and takes the sandbox's authority
// out of any file into which the step has copied it.
func (s *buildStep) narrow(ctx context.Context, diff *overlay.Diff) error {
	omitted, kept := map[string]bool{}, map[string]bool{"/": true}
	isAdded := diff.Omit
	diff.Omit = func(name string) bool { return isAdded(name) || omitted[name] && !kept[name] }
	return walkUpper(ctx, func(name string, f *os.File, info fs.FileInfo) error {
		if isAdded(name) || slices.Contains(s.scratch, name) {
			omitted[name] = true
			return fs.SkipDir
		}
		if s.isPaddocks(name, f, info) {
			omitted[name] = true // unless it is a directory with something to keep
			return nil
		}
		for dir := name; !kept[dir]; dir = path.Dir(dir) {
			kept[dir] = true
		}
		if _, done := diff.Contents[name]; done || s.authority == nil || !info.Mode().IsRegular() || info.Size() < int64(len(s.authority)) {
			return nil
		}
		if content, err := readFile(tartree.Path(f)); err == nil { // which leaves large files alone
			if cleaned := s.withoutAuthority(content); len(cleaned) < len(content) {
				diff.Contents[name] = cleaned
			}
		}
		return nil
	})
}

// isPaddocks reports whether a file is as Paddock left it, or is a link to one that Paddock added.
func (s *buildStep) isPaddocks(name string, f *os.File, info fs.FileInfo) bool {
	before, existed := s.before[name]
	now, err := statx(f)
	switch {
	case !existed && info.Mode()&fs.ModeSymlink != 0: // as update-ca-certificates makes for each authority
		target, _ := tartree.Readlink(f)
		return isAnchor(path.Join(path.Dir(name), target))
	case !existed || err != nil || before.Ino != now.Ino || before.Btime != now.Btime: // a new file may get an old one's number
		return false
	case info.IsDir():
		return before.Mode == now.Mode && before.Uid == now.Uid && before.Gid == now.Gid
	}
	isBrowsers := name == firefoxPolicies || isOnlyNSSModule(name, info.Size()) // whose owner does not matter
	return before.Size == now.Size && before.Mtime == now.Mtime && (before.Ctime == now.Ctime || isBrowsers)
}

func (s *buildStep) withoutAuthority(content []byte) []byte {
	content = bytes.ReplaceAll(content, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.authority}), nil)
	return keystore.Remove(content, s.authority)
}
