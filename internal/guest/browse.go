package guest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// batchSize is how many bytes of names go in one message. Escapes may make six of each.
const batchSize = 128 << 10

// names are those of the image's users and groups.
type names struct{ users, groups map[uint32]string }

func readNames() *names {
	const maxName = 256
	n := &names{map[uint32]string{}, map[uint32]string{}}
	// An image need not have these files, nor need they make sense.
	passwd, _ := readFile("/etc/passwd")
	users, _ := user.ParsePasswd(bytes.NewReader(passwd))
	for _, u := range slices.Backward(users) {
		n.users[uint32(u.Uid)] = u.Name[:min(len(u.Name), maxName)]
	}
	group, _ := readFile("/etc/group")
	groups, _ := user.ParseGroup(bytes.NewReader(group))
	for _, g := range slices.Backward(groups) {
		n.groups[uint32(g.Gid)] = g.Name[:min(len(g.Name), maxName)]
	}
	return n
}

// lstat describes a file, or a link.
func (v *visitor) lstat(path string) (interact.FileInfo, error) {
	stat, err := os.Lstat(path)
	if err != nil {
		return interact.FileInfo{}, err
	}
	return v.describe(path, stat), nil
}

func (v *visitor) describe(path string, stat fs.FileInfo) interact.FileInfo {
	if v.names == nil {
		v.names = readNames()
	}
	ids := stat.Sys().(*syscall.Stat_t)
	info := interact.FileInfo{
		Path: path, Mode: stat.Mode(), Size: stat.Size(), Modified: stat.ModTime().UTC(),
		Owner: cmp.Or(v.names.users[ids.Uid], strconv.Itoa(int(ids.Uid))),
		Group: cmp.Or(v.names.groups[ids.Gid], strconv.Itoa(int(ids.Gid))),
	}
	if year := info.Modified.Year(); year < 1 || year > 9999 { // which JSON cannot hold
		info.Modified = time.Time{}
	}
	if stat.Mode()&fs.ModeSymlink != 0 {
		info.Target, _ = os.Readlink(path)
		if target, err := os.Stat(path); err == nil {
			info.TargetMode = new(target.Mode())
		}
	}
	return info
}

// weight is about how long a description is.
func weight(f interact.FileInfo) int {
	return len(f.Path) + len(f.Target) + len(f.Owner) + len(f.Group) + 32
}

func (h *host) stat(ctx context.Context, p interact.Path) (info interact.FileInfo, err error) {
	err = h.visit(ctx, p, func(v *visitor, path string) error {
		info, err = v.lstat(path)
		return err
	})
	return info, err
}

func (h *host) mkdir(ctx context.Context, p interact.Path) (info interact.FileInfo, err error) {
	err = h.visit(ctx, p, func(v *visitor, path string) error {
		if stat, err := os.Stat(path); err == nil && stat.IsDir() {
			return wire.Exists.Errorf("the directory %s exists", path)
		}
		if err = os.MkdirAll(path, 0o755); err == nil {
			info, err = v.lstat(path)
		}
		return err
	})
	return info, err
}

func (h *host) move(ctx context.Context, req interact.MoveRequest) (info interact.FileInfo, err error) {
	err = h.visit(ctx, req.Path, func(v *visitor, from string) error {
		to := v.resolve(req.To)
		if _, err := os.Lstat(from); err != nil {
			return err
		}
		if err := os.MkdirAll(filepath.Dir(to), 0o755); err != nil {
			return err
		}
		if err = os.Rename(from, to); errors.Is(err, unix.EXDEV) {
			return wire.Invalid.Errorf("%s cannot be renamed to %s, which is on another filesystem: run mv", from, to)
		} else if err == nil {
			info, err = v.lstat(to)
		}
		return err
	})
	return info, err
}

func (h *host) remove(ctx context.Context, p interact.Path) (wire.None, error) {
	return wire.None{}, h.visit(ctx, p, func(_ *visitor, path string) error {
		if p.Path == "" || path == "/" {
			return wire.Invalid.Errorf("name what to remove: an empty path and the root directory are refused")
		}
		// RemoveAll would open the parent, and wait for ever if that is a pipe.
		if _, err := os.Lstat(path); errors.Is(err, unix.ENOTDIR) {
			return err
		}
		return os.RemoveAll(path)
	})
}

func (h *host) list(ctx context.Context, req interact.ListRequest, s *wire.Stream) error {
	return h.visit(whileListening(ctx, s), req.Path, func(v *visitor, dir string) error {
		names, err := readDir(dir, interact.MaxEntries)
		if err != nil {
			return err
		}
		if err := s.Send(wire.None{}); err != nil {
			return err
		}
		l := lister{visitor: v, to: s}
		if err := l.add(dir, names, req.Depth); err != nil {
			return err
		}
		if len(l.batch) > 0 {
			err = l.flush()
		}
		return errors.Join(err, l.flush())
	})
}

// A lister sends descriptions in batches. The caller hangs up when it has too many.
type lister struct {
	*visitor
	to     *wire.Stream
	batch  []interact.FileInfo
	weight int
}

func (l *lister) add(dir string, names []string, depth int) error {
	for _, name := range names {
		info, err := l.lstat(filepath.Join(dir, name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		l.batch = append(l.batch, info)
		if l.weight += weight(info); l.weight > batchSize {
			if err := l.flush(); err != nil {
				return err
			}
		}
		if depth <= 1 || !info.Mode.IsDir() {
			continue
		}
		inner, err := readDir(info.Path, interact.MaxEntries)
		if err == nil {
			err = l.add(info.Path, inner, depth-1)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
			return err
		}
	}
	return nil
}

func (l *lister) flush() error {
	err := l.to.Send(l.batch)
	l.batch, l.weight = l.batch[:0], 0
	return err
}

// readDir returns the sorted names in a directory that has no more than limit.
func readDir(path string, limit int) ([]string, error) {
	dir, err := openFile(path, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(limit + 1)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	} else if len(names) > limit {
		return nil, wire.Limit.Errorf("%s has more than %d files", path, limit)
	}
	slices.Sort(names)
	return names, nil
}

// openFile never waits, and follows none of the links of /proc that lead to what a
// process has open, since that may be from outside.
func openFile(path string, flags int, mode fs.FileMode) (*os.File, error) {
	how := &unix.OpenHow{
		Flags: uint64(flags | unix.O_CLOEXEC | unix.O_NONBLOCK | unix.O_NOCTTY), Mode: uint64(mode), Resolve: unix.RESOLVE_NO_MAGICLINKS,
	}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, how)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// openRegular opens no pipe or device, which might never end.
func openRegular(path string, flags int, mode fs.FileMode) (*os.File, fs.FileInfo, error) {
	f, err := openFile(path, flags, mode)
	if err != nil {
		return nil, nil, err
	}
	stat, err := f.Stat()
	switch {
	case err != nil:
	case stat.IsDir():
		err = &fs.PathError{Op: "open", Path: path, Err: unix.EISDIR}
	case !stat.Mode().IsRegular():
		err = wire.Invalid.Errorf("%s is not a regular file", path)
	default:
		return f, stat, nil
	}
	_ = f.Close()
	return nil, nil, err
}
