package transfer

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// incomingDir is in a host volume. A task's files wait there until all have arrived.
const incomingDir = ".paddock-incoming"

// A writableVolume is a directory of the host that the sandbox has a copy of. It takes
// back regular files alone, so nothing that the workload made can lead a reader elsewhere.
type writableVolume struct {
	plan.Volume
	lock *os.File // until this process ends
	// sent describes each regular file as the guest got it.
	sent map[string]summary.File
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
	archive, feed := io.Pipe()
	defer archive.Close()
	go func() { feed.CloseWithError(source.Archive(feed, int64(t.config.Plan.Limits.Disk))) }()
	return unpack(ctx, guest, v.Destination, func(w io.Writer) error {
		return v.rememberSent(io.TeeReader(archive, io.MultiWriter(t.config.Vault.Identity.Screen(), w)))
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

// rememberSent takes the digests of the files in the archive that is being sent.
func (v *writableVolume) rememberSent(r io.Reader) error {
	v.sent = map[string]summary.File{}
	return tarfile.Each(r, tarfile.NoLimit, func(header *tar.Header, content io.Reader) error {
		switch {
		case header.Typeflag != tar.TypeReg:
			return nil
		case len(v.sent) == workspace.MaxFiles:
			return fmt.Errorf("a writable volume may have at most %d files", workspace.MaxFiles)
		case !workspace.IsPlain(header.Name):
			return fmt.Errorf("%.200q has no plain name, so the volume could not be written back: rename it, or set read_only = true", header.Name)
		}
		digest := record.NewDigest(header.Name)
		if _, err := io.Copy(digest, content); err != nil {
			return err
		}
		v.sent[header.Name] = digest.File()
		return nil
	})
}

// writeBack changes nothing unless all of the guest's copy has arrived, and then only the
// files whose content the task changed.
func (v *writableVolume) writeBack(ctx context.Context, guest *wire.Client, limit plan.Size) error {
	return v.withRoot(func(root *os.Root) error {
		if err := root.Mkdir(incomingDir, 0o700); err != nil {
			return err
		}
		defer root.RemoveAll(incomingDir) //nolint:errcheck // the next writer tries again
		incoming, err := root.OpenRoot(incomingDir)
		if err != nil {
			return err
		}
		defer incoming.Close()
		files, omitted, err := gather(ctx, guest, incoming, agent.GatherRequest{
			Dir: v.Destination, RequireDir: true,
			Selection: workspace.Selection{Globs: []string{"**"}, Bytes: int64(limit), Files: workspace.MaxFiles},
		})
		if err != nil {
			return err
		}
		if omitted.Lossy {
			return fmt.Errorf("%.300s", omitted.First)
		}
		return v.merge(root, files)
	})
}

// merge removes and installs as many files as it can, and returns the first error.
func (v *writableVolume) merge(root *os.Root, files []workspace.File) (err error) {
	files = slices.DeleteFunc(files, func(f workspace.File) bool {
		unchanged := v.sent[f.Name].SHA256 == f.SHA256
		delete(v.sent, f.Name)
		return unchanged
	})
	for name := range v.sent {
		if removeErr := root.Remove(name); !errors.Is(removeErr, fs.ErrNotExist) {
			err = cmp.Or(err, removeErr)
		}
	}
	for _, f := range files {
		installErr := install(root, f)
		err = cmp.Or(err, installErr)
	}
	if err != nil {
		return fmt.Errorf("not in full: %w", err)
	}
	return nil
}

// install moves a file into place. It takes the owner and permissions of the one that it
// replaces, or else those of its directory.
func install(root *os.Root, f workspace.File) error {
	like, err := makeDirs(root, path.Dir(f.Name))
	if err != nil {
		return err
	}
	mode := like.Mode().Perm() &^ 0o111
	if old, err := root.Lstat(f.Name); err == nil && old.Mode().IsRegular() {
		like, mode = old, old.Mode().Perm()
	} else if err == nil && old.IsDir() {
		_ = root.Remove(f.Name) // if the task has emptied it
	}
	staged := path.Join(incomingDir, f.Name)
	if err := setOwnerAndMode(root, staged, like, mode); err != nil {
		return err
	}
	return root.Rename(staged, f.Name)
}

// makeDirs follows no link, which would lead to files that the task did not change.
func makeDirs(root *os.Root, dir string) (fs.FileInfo, error) {
	if dir == "." {
		return root.Lstat(dir)
	}
	parent, err := makeDirs(root, path.Dir(dir))
	if err != nil {
		return nil, err
	}
	info, err := root.Lstat(dir)
	if err == nil && !info.IsDir() {
		return nil, fmt.Errorf("%.200q is not a directory in the volume", dir)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return info, err
	}
	if err := root.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	return parent, setOwnerAndMode(root, dir, parent, parent.Mode().Perm())
}

// setOwnerAndMode gives a file a mode, and the owner of another.
func setOwnerAndMode(root *os.Root, name string, like fs.FileInfo, mode fs.FileMode) error {
	owner := like.Sys().(*syscall.Stat_t)
	if err := root.Chmod(name, mode); err != nil {
		return err
	}
	return root.Lchown(name, int(owner.Uid), int(owner.Gid))
}
