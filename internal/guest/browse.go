package guest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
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

// batchSize is how many bytes of names go in one message. JSON may need six bytes for each.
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
func (c *actingUser) lstat(path string) (interact.FileInfo, error) {
	stat, err := os.Lstat(path)
	if err != nil {
		return interact.FileInfo{}, err
	}
	return c.describe(path, stat), nil
}

func (c *actingUser) describe(path string, stat fs.FileInfo) interact.FileInfo {
	if c.names == nil {
		c.names = readNames()
	}
	ids := stat.Sys().(*syscall.Stat_t)
	info := interact.FileInfo{
		Path: path, Mode: stat.Mode(), Size: stat.Size(),
		Modified: timeOf(ids.Mtim), Accessed: timeOf(ids.Atim), Changed: timeOf(ids.Ctim),
		UID: ids.Uid, GID: ids.Gid, Metadata: readMetadata(path),
		Owner: cmp.Or(c.names.users[ids.Uid], strconv.Itoa(int(ids.Uid))),
		Group: cmp.Or(c.names.groups[ids.Gid], strconv.Itoa(int(ids.Gid))),
	}
	if stat.Mode()&fs.ModeSymlink != 0 {
		info.Target, _ = os.Readlink(path)
		if target, err := os.Stat(path); err == nil {
			info.TargetMode = new(target.Mode())
		}
	}
	return info
}

// timeOf returns zero for a time that JSON cannot hold.
func timeOf(stamp syscall.Timespec) time.Time {
	t := time.Unix(stamp.Unix()).UTC()
	if t.Year() < 1 || t.Year() > 9999 {
		return time.Time{}
	}
	return t
}

// encodedSize estimates the length of a description in a message.
func encodedSize(f interact.FileInfo) int { return f.TextSize() + 64 }

// describeAfter runs change, as withPath does, and describes the file whose path that returns.
func (h *interactServer) describeAfter(ctx context.Context, p interact.Path, change func(c *actingUser, path string) (string, error)) (info interact.FileInfo, err error) {
	err = h.withPath(ctx, p, func(c *actingUser, path string) error {
		path, err := change(c, path)
		if err != nil {
			return err
		}
		info, err = c.lstat(path)
		return err
	})
	return info, err
}

func (h *interactServer) stat(ctx context.Context, p interact.Path) (interact.FileInfo, error) {
	return h.describeAfter(ctx, p, func(_ *actingUser, path string) (string, error) { return path, nil })
}

func (h *interactServer) mkdir(ctx context.Context, p interact.Path) (interact.FileInfo, error) {
	return h.describeAfter(ctx, p, func(_ *actingUser, path string) (string, error) {
		if stat, err := os.Stat(path); err == nil && stat.IsDir() {
			return "", wire.Exists.Errorf("the directory %s exists", path)
		}
		return path, os.MkdirAll(path, 0o755)
	})
}

func (h *interactServer) move(ctx context.Context, req interact.MoveRequest) (interact.FileInfo, error) {
	return h.describeAfter(ctx, req.Path, func(c *actingUser, from string) (string, error) {
		to := c.resolve(req.To)
		if _, err := os.Lstat(from); err != nil {
			return "", err
		}
		if err := os.MkdirAll(filepath.Dir(to), 0o755); err != nil {
			return "", err
		}
		err := os.Rename(from, to)
		if errors.Is(err, unix.EXDEV) {
			return "", wire.Invalid.Errorf("%s cannot be renamed to %s, which is on another filesystem: run mv", from, to)
		}
		return to, err
	})
}

func (h *interactServer) remove(ctx context.Context, p interact.Path) (wire.None, error) {
	return wire.None{}, h.withPath(ctx, p, func(_ *actingUser, path string) error {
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

func (h *interactServer) list(ctx context.Context, req interact.ListRequest, s *wire.Stream) error {
	return h.withPath(s.UntilHangUp(ctx), req.Path, func(c *actingUser, dir string) error {
		names, err := readDir(dir, interact.MaxEntries)
		if err != nil {
			return err
		}
		if err := s.Send(wire.None{}); err != nil {
			return err
		}
		l := lister{actingUser: c, to: s}
		if err := l.add(dir, names, req.Depth); err != nil {
			return err
		}
		if len(l.batch) > 0 {
			if err := l.flush(); err != nil {
				return err
			}
		}
		return l.flush() // an empty batch ends the listing
	})
}

// A lister sends descriptions in batches. The caller hangs up when it has too many.
type lister struct {
	*actingUser
	to    *wire.Stream
	batch []interact.FileInfo
	size  int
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
		l.size += encodedSize(info)
		if l.size > batchSize {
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
	l.batch, l.size = l.batch[:0], 0
	return err
}
