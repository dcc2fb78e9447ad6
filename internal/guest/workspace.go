package guest

import (
	"bufio"
	"context"
	"errors"
	"fmt"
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

// serveWorkspace adds the operations on workspaces and artifacts.
func (srv *server) serveWorkspace(mux wire.Mux) {
	agent.FindBaseline.Handle(mux, findBaseline)
	agent.OpenWorkspace.Handle(mux, func(_ context.Context, req agent.OpenRequest) (string, error) {
		return srv.current().openWorkspace(req)
	})
	agent.SaveBaseline.Handle(mux, saveBaseline)
	handleAction(mux, agent.Replay, func(dir string) error { return srv.current().replayEvidence(dir) })
	handleAction(mux, agent.PlaceLayer, func(dir string) error { return srv.current().placeLayer(dir) })
	handleAction(mux, agent.ReplayOnLayer, func(dir string) error { return srv.current().replayOnLayer(dir) })
	agent.EnterWorkspace.Handle(mux, func(_ context.Context, dir string) (string, error) { return srv.current().enterWorkDir(dir) })
	handleAction(mux, agent.Protect, func(req agent.ProtectRequest) error {
		w := srv.current()
		if err := w.inWorkloadRoot(func() error { return protect(req) }); err != nil || !req.Discard {
			return err
		}
		return w.discard(req.Path)
	})

	agent.Diff.Handle(mux, diff)
	agent.Commits.Handle(mux, writeCommits)
	agent.ReadStart.Handle(mux, readStart)
	agent.ReadBaseline.Handle(mux, func(_ context.Context, _ wire.None, w *bufio.Writer) (wire.None, error) {
		return wire.None{}, withBaselineFile(baselineDir, func(_ workspace.Tree, stored *os.File) error { return wire.CopyTo(w)(stored) })
	})
	agent.Gather.Handle(mux, func(_ context.Context, req agent.GatherRequest, w *bufio.Writer) (omitted workspace.Omissions, err error) {
		req.Skip = isOnlyNSSModule
		open := withTree
		if req.RequireDir {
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

func diff(ctx context.Context, dir string, w *bufio.Writer) (report workspace.Report, err error) {
	origin, err := loadOrigin(ctx)
	if err != nil {
		return report, err
	}
	err = withUpper(dir, func(t, upper workspace.Tree) error {
		return withLayeredBaseline(func(layer *workspace.Layer) error {
			if layer != nil {
				report, err = layer.Diff(w, t, upper, origin)
				return err
			}
			return withBaseline(baselineDir, func(_ workspace.Tree, baseline workspace.Baseline) error {
				report, err = t.Diff(w, baseline, origin)
				return err
			})
		})
	})
	return report, err
}

func writeCommits(ctx context.Context, dir string, w *bufio.Writer) (report workspace.Report, err error) {
	origin, err := loadOrigin(ctx)
	if err != nil {
		return report, err
	}
	err = withDir("/", func(root workspace.Tree) error {
		report, err = root.WriteCommits(w, dir, origin)
		return err
	})
	return report, err
}

// withTree opens a directory of the root filesystem from outside the workload's
// namespaces, which may be gone. One that is now missing or behind a link is empty.
func withTree(dir string, use func(workspace.Tree) error) error {
	return withTreeIn(agent.RootDir, dir, use)
}

func withTreeIn(top, dir string, use func(workspace.Tree) error) error {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, top+filepath.Join("/", dir), how)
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

func (w *workload) openWorkspace(req agent.OpenRequest) (dir string, err error) {
	w.setWorkDir("/")
	err = w.inWorkloadRoot(func() error {
		if _, err := os.Stat(req.Dir); err != nil && !req.Create {
			return fmt.Errorf("the image has no directory %s", req.Dir)
		}
		if err := errors.Join(os.MkdirAll(req.Dir, 0o755), os.RemoveAll(agent.EvidenceDir)); err != nil {
			return err
		}
		dir, err = filepath.EvalSymlinks(req.Dir)
		if dir == "/" {
			return fmt.Errorf("%s is the root directory", req.Dir)
		}
		return err
	})
	if err != nil {
		return "", err
	}
	return dir, withDir(dir, func(t workspace.Tree) error {
		if req.Clear {
			if err := t.Clear(); err != nil {
				return err
			}
		}
		return w.chownTree(t, workspace.NoFile)
	})
}

// chownTree gives a tree to the workload's user. It skips what is theirs already, since a
// change of owner copies a file out of the image, and does not even look where isTheirs is true.
func (w *workload) chownTree(t workspace.Tree, isTheirs func(name string) bool) error {
	chown := func(name string, _ fs.DirEntry) (bool, error) {
		if isTheirs(name) {
			return true, nil
		}
		info, err := t.Lstat(name)
		if err == nil && int(info.Sys().(*syscall.Stat_t).Uid) != w.user.UID {
			err = t.Lchown(name, w.user.UID, w.user.GID)
		}
		return true, err
	}
	_, err := chown(".", nil)
	return errors.Join(err, t.Walk(chown))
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
			if err := withTree(filepath.Join(agent.EvidenceDir, agent.EvidenceFiles), t.Overlay); err != nil {
				return err
			}
			return w.chownTree(t, workspace.NoFile)
		})
	})
	return errors.Join(err, os.RemoveAll(agent.RootDir+agent.EvidenceDir))
}

func (w *workload) enterWorkDir(dir string) (resolved string, err error) {
	w.setWorkDir(dir)
	err = w.inWorkloadRoot(func() error {
		resolved, err = filepath.EvalSymlinks(dir)
		if err != nil {
			resolved = dir // the command will fail, and say why
		}
		// In a clone of a running sandbox it is hidden already.
		if _, err := os.Lstat(filepath.Join(baselineDir, baselineInfoFile)); err == nil {
			return hide(baselineDir, layerDir)
		}
		return hide(layerDir) // a verifier may have had no use for it
	})
	return resolved, err
}

func (w *workload) setWorkDir(dir string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.workDir = dir
}

// protect serves agent.Protect. It runs in the workload's root.
func protect(req agent.ProtectRequest) error {
	if req.ReadOnly {
		return mount.Bind(req.Path, req.Path, unix.MOUNT_ATTR_RDONLY)
	}
	// Only a clone of a running sandbox has anything to undo.
	if err := unix.Access(req.Path, unix.W_OK); errors.Is(err, unix.EROFS) {
		return unix.Unmount(req.Path, unix.MNT_DETACH)
	}
	return nil
}
