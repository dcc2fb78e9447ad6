package guest

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// The baseline is kept in the root filesystem, so that snapshots have it, and under a
// mount, so that the workload does not.
const (
	baselineDir  = "/.paddock"
	baselineFile = "baseline.tar"
	baselineNote = "baseline.json"
	// baselineVersion is the format of those two.
	baselineVersion = 1
)

type storedBaseline struct {
	Version int
	agent.Baseline
}

// serveWorkspace adds the operations on workspaces and artifacts.
func (a *server) serveWorkspace(mux wire.Mux) {
	agent.FindBaseline.Handle(mux, findBaseline)
	agent.OpenWorkspace.Handle(mux, func(_ context.Context, req agent.OpenRequest) (string, error) {
		return a.current().openWorkspace(req)
	})
	agent.SaveBaseline.Handle(mux, saveBaseline)
	agent.Replay.Handle(mux, func(_ context.Context, dir string) (wire.None, error) {
		return wire.None{}, a.current().replayEvidence(dir)
	})
	agent.Enter.Handle(mux, func(_ context.Context, dir string) (string, error) { return a.current().enterWorkDir(dir) })
	agent.Protect.Handle(mux, func(_ context.Context, req agent.ProtectRequest) (wire.None, error) {
		return wire.None{}, a.current().inside(func() error { return protect(req) })
	})

	agent.Diff.Handle(mux, func(_ context.Context, dir string, w *bufio.Writer) (wire.None, error) {
		return wire.None{}, withBaseline(baselineDir, func(_ workspace.Tree, baseline workspace.Baseline) error {
			return withTree(dir, func(t workspace.Tree) error { return t.Diff(w, baseline) })
		})
	})
	agent.ReadBaseline.Handle(mux, func(_ context.Context, _ wire.None, w *bufio.Writer) (wire.None, error) {
		return wire.None{}, withStored(baselineDir, func(_ workspace.Tree, stored *os.File) error { return wire.CopyTo(w)(stored) })
	})
	agent.Gather.Handle(mux, func(_ context.Context, req agent.GatherRequest, w *bufio.Writer) (omitted workspace.Omissions, err error) {
		open := withTree
		if req.Whole {
			open = withDir
		}
		err = withTree("/", func(root workspace.Tree) error {
			return open(req.Dir, func(dir workspace.Tree) error {
				omitted, err = req.Gather(w, dir, root)
				return err
			})
		})
		return omitted, err
	})
}

// withTree opens a directory of the root filesystem from outside the workload's
// namespaces, which may be gone. One that is now missing or behind a link is empty.
func withTree(dir string, use func(workspace.Tree) error) error {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, agent.RootDir+filepath.Join("/", dir), how)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return use(workspace.Tree{})
	} else if err != nil {
		return &fs.PathError{Op: "open", Path: dir, Err: err}
	}
	defer unix.Close(fd)
	root, err := os.OpenRoot(fmt.Sprintf("/proc/self/fd/%d", fd))
	if err != nil {
		return err
	}
	defer root.Close()
	return use(workspace.Tree{Root: root})
}

// withDir is withTree for a directory that must be there.
func withDir(dir string, use func(workspace.Tree) error) error {
	return withTree(dir, func(t workspace.Tree) error {
		if t.Root == nil {
			return fmt.Errorf("%s is not a directory in the sandbox", dir)
		}
		return use(t)
	})
}

func withStored(dir string, use func(workspace.Tree, *os.File) error) error {
	return withDir(dir, func(store workspace.Tree) error {
		stored, err := store.OpenFile(baselineFile, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		defer stored.Close()
		return use(store, stored)
	})
}

func withBaseline(dir string, use func(workspace.Tree, workspace.Baseline) error) error {
	return withStored(dir, func(store workspace.Tree, stored *os.File) error {
		baseline, err := workspace.Load(stored)
		if err != nil {
			return fmt.Errorf("read the baseline: %w", err)
		}
		return use(store, baseline)
	})
}

func findBaseline(context.Context, wire.None) (agent.Baseline, error) {
	var stored storedBaseline
	err := withTree(baselineDir, func(store workspace.Tree) error {
		if note := store.ReadSmall(baselineNote); len(note) > 0 && (json.Unmarshal(note, &stored) != nil || stored.Version != baselineVersion) {
			return fmt.Errorf("%s in the image or snapshot is not a baseline of format %d", baselineDir, baselineVersion)
		}
		return nil
	})
	return stored.Baseline, err
}

func saveBaseline(_ context.Context, b agent.Baseline) (agent.Baseline, error) {
	err := withDir("/", func(root workspace.Tree) error { return root.MakeDirs(baselineDir[1:]) })
	if err != nil {
		return b, err
	}
	err = withDir(baselineDir, func(store workspace.Tree) error {
		if err := errors.Join(store.RemoveAll(baselineNote), store.RemoveAll(baselineFile)); err != nil {
			return err
		}
		file, err := store.OpenFile(baselineFile, os.O_WRONLY|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
		defer file.Close()
		hash := sha256.New()
		buffer := bufio.NewWriterSize(io.MultiWriter(file, hash), 64<<10)
		err = withDir(b.Dir, func(t workspace.Tree) error {
			b.Commit = t.Commit()
			return t.Save(buffer)
		})
		if err := errors.Join(err, buffer.Flush()); err != nil {
			return err
		}
		b.SHA256 = hex.EncodeToString(hash.Sum(nil))
		b.Size, _ = file.Seek(0, io.SeekCurrent)                    // which cannot fail
		note, _ := json.Marshal(storedBaseline{baselineVersion, b}) // nor can this
		return store.WriteFile(baselineNote, note, 0o600)
	})
	if errors.Is(err, unix.ENOSPC) {
		err = errors.New("the workspace and a copy of it do not fit in the disk limit")
	}
	return b, err
}

func (w *workload) openWorkspace(req agent.OpenRequest) (dir string, err error) {
	w.setWorkDir("/")
	err = w.inside(func() error {
		if _, err := os.Stat(req.Dir); err != nil && !req.Create {
			return fmt.Errorf("the image has no directory %s", req.Dir)
		}
		if err := errors.Join(os.MkdirAll(req.Dir, 0o755), os.RemoveAll(agent.EvidenceDir)); err != nil {
			return err
		}
		if dir, err = filepath.EvalSymlinks(req.Dir); dir == "/" {
			return fmt.Errorf("%s is the root directory", req.Dir)
		}
		return err
	})
	if err != nil {
		return "", err
	}
	return dir, withDir(dir, func(t workspace.Tree) error {
		if req.Clear {
			if err := errors.Join(t.Revert(nil), t.RemoveAll(".git")); err != nil {
				return err
			}
		}
		return w.own(t)
	})
}

// own gives a tree to the workload's user. It spares what is theirs already, since a
// change of owner copies a file out of the image.
func (w *workload) own(t workspace.Tree) error {
	give := func(name string, _ fs.DirEntry) (bool, error) {
		info, err := t.Lstat(name)
		if err == nil && int(info.Sys().(*syscall.Stat_t).Uid) != w.user.UID {
			err = t.Lchown(name, w.user.UID, w.user.GID)
		}
		return true, err
	}
	_, err := give(".", nil)
	return errors.Join(err, t.Walk(give))
}

func (w *workload) replayEvidence(dir string) error {
	err := withBaseline(agent.EvidenceDir, func(evidence workspace.Tree, baseline workspace.Baseline) error {
		changes, err := evidence.Open(agent.EvidencePatch)
		if err != nil {
			return err
		}
		defer changes.Close()
		return withDir(dir, func(t workspace.Tree) error {
			if err := t.Replay(baseline, changes); err != nil {
				return err
			}
			return errors.Join(withTree(filepath.Join(agent.EvidenceDir, agent.EvidenceFiles), t.Overlay), w.own(t))
		})
	})
	return errors.Join(err, os.RemoveAll(agent.RootDir+agent.EvidenceDir))
}

func (w *workload) enterWorkDir(dir string) (resolved string, err error) {
	w.setWorkDir(dir)
	err = w.inside(func() error {
		if resolved, err = filepath.EvalSymlinks(dir); err != nil {
			resolved = dir // the command will fail, and say why
		}
		// In a clone of a running sandbox it is hidden already.
		if _, err := os.Lstat(filepath.Join(baselineDir, baselineNote)); err == nil {
			return hide(baselineDir)
		}
		return nil
	})
	return resolved, err
}

func (w *workload) setWorkDir(dir string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.workDir = dir
}

// protect runs inside.
func protect(req agent.ProtectRequest) error {
	if req.ReadOnly {
		return mount.Bind(req.Path, req.Path, unix.MOUNT_ATTR_RDONLY)
	}
	// Only a clone of a running sandbox has anything to undo.
	if errors.Is(unix.Access(req.Path, unix.W_OK), unix.EROFS) {
		return unix.Unmount(req.Path, unix.MNT_DETACH)
	}
	return nil
}
