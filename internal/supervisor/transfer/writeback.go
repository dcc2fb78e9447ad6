package transfer

import (
	"archive/tar"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A destination is a directory of the host that takes a guest's changes.
type destination struct {
	root *os.Root
	// incoming, in root, is where regular files wait until all have arrived.
	incoming string
	// shared says that it is a group's directory, and not a volume.
	shared bool
}

// stage calls use with an empty directory at d.incoming.
func (d destination) stage(use func(incoming *os.Root) error) error {
	if err := d.root.Mkdir(d.incoming, 0o700); err != nil {
		return err
	}
	defer d.root.RemoveAll(d.incoming) //nolint:errcheck // a volume's next writer tries again
	incoming, err := d.root.OpenRoot(d.incoming)
	if err != nil {
		return err
	}
	defer incoming.Close()
	return use(incoming)
}

// writeBack changes nothing until the guest's copy at dir has arrived, and then only what the task changed
// and ignore does not name. The result names each change that it cannot make, and the host keeps what it had there.
func (d destination) writeBack(ctx context.Context, guest *wire.Client, dir string, sent tree, ignore func(name string) bool, limit plan.Size, result *record.Result) error {
	return d.stage(func(incoming *os.Root) error {
		left, err := d.receive(ctx, guest, dir, sent, incoming, limit)
		if err != nil {
			return err
		}
		for _, t := range []tree{sent, left} {
			maps.DeleteFunc(t, func(name string, _ entry) bool { return ignore(name) })
		}
		d.merge(sent, left, func(name string, err error) { result.Omit(path.Join(dir, name), err.Error()) })
		if d.shared || maps.Equal(sent, left) { // an allocation's files are as safe as they are under any driver
			return nil
		}
		top, err := d.root.Open(".")
		if err != nil {
			return err
		}
		defer top.Close()
		return os.NewSyscallError("syncfs", unix.Syncfs(int(top.Fd()))) // since the sandbox's disk is about to go
	})
}

// receive stores the regular files of the guest's copy in incoming, and describes all of that copy.
func (d destination) receive(ctx context.Context, guest *wire.Client, dir string, sent tree, incoming *os.Root, limit plan.Size) (tree, error) {
	files, omitted, err := gather(ctx, guest, incoming, agent.GatherRequest{
		Dir: dir, RequireDir: true,
		Selection: workspace.Selection{Globs: []string{"**"}, Bytes: int64(limit), Files: workspace.MaxFiles},
	})
	if err != nil {
		return nil, err
	}
	left, err := d.listTree(ctx, guest, dir)
	modes := left
	if errors.Is(err, wire.Unsupported) { // the agent in an old snapshot's memory
		// Its files are the whole copy only if it left nothing out. Directories are taken to have stayed.
		left, modes, err = maps.Clone(sent), sent, nil
		maps.DeleteFunc(left, func(_ string, e entry) bool { return e.kind != tar.TypeDir })
		if omitted.Count > 0 {
			err = fmt.Errorf("%.300s, and the snapshot is too old to hand such files back: make it again", omitted.First)
		}
	}
	if err != nil {
		return nil, err
	}
	for _, f := range files {
		left[f.Name] = entry{kind: tar.TypeReg, content: f.SHA256, size: f.Size, executable: d.shared && f.Executable, private: modes[f.Name].private}
	}
	return left, nil
}

// listTree describes a directory of the guest, without the content of its regular files.
func (d destination) listTree(ctx context.Context, guest *wire.Client, dir string) (tree, error) {
	const maxText = 64 * plan.MiB
	ctx, cancel := withCollectTimeout(ctx)
	defer cancel()
	listed, text := tree{}, 0
	_, err := agent.ListTree.Call(ctx, guest, dir, func(r io.Reader) error {
		return tarfile.Each(r, 2*workspace.MaxFiles, func(header *tar.Header, _ io.Reader) error {
			text += len(header.Name) + len(header.Linkname)
			if plan.Size(text) > maxText {
				return fmt.Errorf("the names of its files take more than %s", maxText)
			}
			e := entry{kind: header.Typeflag, private: d.shared && isPrivate(header.FileInfo().Mode())}
			if e.kind == tar.TypeSymlink {
				e.content = header.Linkname
			}
			listed[path.Clean(header.Name)] = e
			return nil
		})
	})
	return listed, err
}

// merge makes the changes from sent to left in d. The regular files are in d.incoming.
func (d destination) merge(sent, left tree, omit func(name string, err error)) {
	var changed []string // each directory before what is in it
	refused := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(left)) {
		was, existed := sent[name]
		now := left[name]
		if now == was || d.isNodes(name) || !existed && now.isSpecial() || hasAncestorIn(refused, name) {
			continue
		}
		if err := d.checkReturnable(name, now); err != nil {
			refused[name] = true
			omit(name, err)
			continue
		}
		changed = append(changed, name)
	}

	for _, name := range slices.Backward(slices.Sorted(maps.Keys(sent))) {
		// A file or a link that takes the place of another replaces it in one step.
		now, exists := left[name]
		if exists && now.isDir() == sent[name].isDir() || d.isNodes(name) || refused[name] || hasAncestorIn(refused, name) || d.isBehindLink(name) {
			continue
		}
		// A directory stays if somebody on the host has put more in it.
		if err := d.remove(name); err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTEMPTY) {
			omit(name, err)
		}
	}

	for _, name := range changed {
		if err := d.install(name, left[name]); err != nil {
			omit(name, err)
		}
	}
}

// isBehindLink reports whether a name now leads to some other file than the one that the task had.
func (d destination) isBehindLink(name string) bool {
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		if info, err := d.root.Lstat(dir); err == nil && info.Mode()&fs.ModeSymlink != 0 {
			return true
		}
	}
	return false
}

func hasAncestorIn(names map[string]bool, name string) bool {
	for dir := path.Dir(name); dir != "." && dir != "/"; dir = path.Dir(dir) {
		if names[dir] {
			return true
		}
	}
	return false
}

// checkReturnable says why an entry cannot be put in d.
func (d destination) checkReturnable(name string, e entry) error {
	switch {
	case !workspace.IsPlain(name) || path.IsAbs(name) || strings.HasPrefix(name, sandbox.IncomingPrefix):
		return errors.New("it has no plain name")
	case e.isSpecial():
		return errors.New("it has become a pipe, a socket or a device")
	case e.kind == tar.TypeSymlink && !tarfile.StaysInside(name, e.content):
		return fmt.Errorf("it is a link to %.200q, which may be outside the volume", e.content)
	case e.kind == tar.TypeReg && e.content == "":
		return fmt.Errorf("it is over the disk limit, or the limit of %d files", workspace.MaxFiles)
	case d.shared:
		return checkShareable(name, e)
	}
	return nil
}

// install puts an entry in place. A regular file takes the owner and permissions of the one
// that it replaces, and anything else those of its directory. In a group's directory, a file
// is executable if it was in the guest, and a file or directory is private likewise.
func (d destination) install(name string, e entry) error {
	root := d.root
	if e.isDir() {
		made, err := makeDirs(root, name)
		if err != nil || !d.shared {
			return err
		}
		return d.chmodDir(name, withPrivacy(made.Mode().Perm(), e.private))
	}
	like, err := makeDirs(root, path.Dir(name))
	if err != nil {
		return err
	}
	if e.kind == tar.TypeSymlink {
		staged := path.Join(d.incoming, rand.Text())
		if err := root.Symlink(e.content, staged); err != nil {
			return err
		}
		if err := setOwner(root, staged, like); err != nil {
			return err
		}
		return d.moveIn(staged, name)
	}
	mode := like.Mode().Perm() &^ 0o111
	if old, err := root.Lstat(name); err == nil && old.Mode().IsRegular() {
		like, mode = old, old.Mode().Perm()
	}
	if d.shared {
		mode = withPrivacy(mode&^0o111, e.private)
	}
	if e.executable {
		mode |= mode & 0o444 >> 2
	}
	staged := path.Join(d.incoming, name)
	if err := setOwnerAndMode(root, staged, like, mode); err != nil {
		return err
	}
	return d.moveIn(staged, name)
}

// chmodDir follows no link, as inParent does not.
func (d destination) chmodDir(name string, mode fs.FileMode) error {
	return d.inParent(name+"/file", func(dir int, _ string) error {
		return os.NewSyscallError("chmod", unix.Fchmodat(dir, ".", uint32(mode), 0))
	})
}

// moveIn renames a file that is in d.incoming.
func (d destination) moveIn(staged, name string) error {
	return d.inParent(staged, func(from int, old string) error {
		return d.inParent(name, func(to int, base string) error {
			return os.NewSyscallError("rename", unix.Renameat(from, old, to, base))
		})
	})
}

// remove takes away a file, a link or an empty directory.
func (d destination) remove(name string) error {
	return d.inParent(name, func(dir int, base string) error {
		err := unix.Unlinkat(dir, base, 0)
		if errors.Is(err, unix.EISDIR) {
			err = unix.Unlinkat(dir, base, unix.AT_REMOVEDIR)
		}
		return os.NewSyscallError("remove", err)
	})
}

// inParent calls use with the directory that has a name, reached through no link. Another task
// can swap a directory for a link at any moment, and a name is judged by where it seems to be.
func (d destination) inParent(name string, use func(dir int, base string) error) error {
	top, err := d.root.Open(".")
	if err != nil {
		return err
	}
	defer top.Close()
	dir, err := tartree.Pin(top, path.Dir(name))
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(int(dir.Fd()), path.Base(name))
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
	if err := root.Chmod(name, mode); err != nil {
		return err
	}
	return setOwner(root, name, like)
}

func setOwner(root *os.Root, name string, like fs.FileInfo) error {
	owner := like.Sys().(*syscall.Stat_t)
	return root.Lchown(name, int(owner.Uid), int(owner.Gid))
}
