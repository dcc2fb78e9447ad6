package guest

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// isKernels reports whether a path is at or below one on which the kernel's files are mounted.
func isKernels(name string) bool {
	top, _, _ := strings.Cut(strings.TrimPrefix(name, "/"), "/")
	return top == "proc" || top == "sys" || top == "dev"
}

// export serves interact.Export.
func (h *interactServer) export(ctx context.Context, pattern string, s *wire.Stream) error {
	var matches, targets []string
	err := h.workload().asRoot(func() (err error) {
		matches, err = filepath.Glob(path.Join("/", pattern))
		for _, match := range matches {
			target := existing(match)
			if target == nil { // a link that leads nowhere is copied as it is
				target = []string{path.Join(append(existing(path.Dir(match)), path.Base(match))...)}
			}
			targets = append(targets, target[0])
		}
		return wire.Invalid.Wrap(err)
	})
	if err != nil {
		return err
	}
	if err := s.Send(wire.None{}); err != nil {
		return err
	}
	ctx = s.UntilHangUp(ctx)
	return s.SendOutput(func(w *bufio.Writer) error {
		for i, match := range matches {
			if err := exportTree(ctx, w, match, targets[i]); err != nil {
				return err
			}
		}
		return tar.NewWriter(w).Close()
	})
}

// exportTree writes the entries of the tree at target under another name.
func exportTree(ctx context.Context, w io.Writer, as, target string) error {
	root, err := os.Open(agent.RootDir)
	if err != nil {
		return err
	}
	defer root.Close()
	top, err := tartree.Pin(root, "."+target)
	if err != nil {
		return err
	}
	defer top.Close()
	archive, added := tartree.NewWriter(w), networkFiles()
	err = tartree.Walk(ctx, top, func(name string, f *os.File, info fs.FileInfo) error {
		if absolute := path.Join(target, name); isKernels(absolute) || added[absolute] != "" || absolute == path.Dir(extraFile) {
			return fs.SkipDir
		}
		return archive.Add(path.Join(".", as, name), f, info)
	})
	if err != nil {
		return err
	}
	return archive.Flush()
}

// importArchive serves interact.Import.
func (h *interactServer) importArchive(_ context.Context, to interact.Destination, s *wire.Stream) error {
	return h.workload().asRoot(func() error {
		im := importer{dest: path.Join("/", to.Path), dirTimes: tarfile.DirTimes{}}
		if to.HomeOf != "" {
			home, err := lookUpAccount(to.HomeOf)
			if err != nil {
				return wire.UnknownUser.Wrap(err)
			}
			im.dest = path.Join(home.Home, to.Path)
		}
		if to.Owner != "" {
			uid, gid, err := lookUpOwner(to.Owner)
			if err != nil {
				return wire.UnknownUser.Wrap(err)
			}
			im.hasOwner, im.uid, im.gid = true, uid, gid
		}
		return new(actingUser).receive(s, "/", func(archive io.Reader) error {
			if strings.HasSuffix(to.Path, "/") {
				if err := im.makeDirs(im.dest); err != nil {
					return err
				}
			}
			defer im.dirTimes.Apply(os.Chtimes)
			return withArchiveCode(tarfile.Each(archive, tarfile.NoLimit, im.add))
		})
	})
}

// lookUpOwner understands what COPY's --chown does. With no group, a name stands for its
// user's own, and a number for both.
func lookUpOwner(spec string) (uid, gid int, err error) {
	if id, err := strconv.ParseUint(spec, 10, 31); err == nil {
		return int(id), int(id), nil
	}
	// Root needs no entry, and an image need not have these files.
	passwd, _ := readFile("/etc/passwd")
	group, _ := readFile("/etc/group")
	found, err := user.GetExecUser(spec, nil, bytes.NewReader(append(passwd, "\nroot:x:0:0::/:\n"...)), bytes.NewReader(append(group, "\nroot:x:0:\n"...)))
	if err != nil {
		return 0, 0, fmt.Errorf("the owner %q is not in the image: %w", spec, err)
	}
	return found.Uid, found.Gid, nil
}

// An importer places the entries of one archive. It runs in the workload's root.
type importer struct {
	dest     string
	hasOwner bool
	uid, gid int
	dirTimes tarfile.DirTimes
}

func (im importer) place(name string) string { return path.Join(im.dest, path.Join("/", name)) }

func (im importer) add(h *tar.Header, content io.Reader) error {
	name := im.place(h.Name)
	if h.PAXRecords[interact.LoneFile] != "" && !isDir(im.dest) {
		name = im.dest
	}
	switch {
	case isKernels(name):
		return nil
	case name == im.dest && h.Typeflag == tar.TypeDir: // which takes nothing from its source
		return im.makeDirs(name)
	}
	if err := im.makeDirs(path.Dir(name)); err != nil {
		return err
	}
	if old, err := os.Lstat(name); err == nil {
		switch {
		case h.Typeflag == tar.TypeDir && isDir(name):
			return im.setAttributes(name+"/", h)
		case h.Typeflag == tar.TypeDir || old.IsDir():
			return wire.Invalid.Errorf("%s is in the image already, and a file and a directory cannot replace each other", name)
		}
		if err := os.Remove(name); err != nil {
			return err
		}
	}
	if h.Typeflag == tar.TypeLink {
		return os.Link(im.place(h.Linkname), name)
	}
	if err := createEntry(name, h, content); err != nil {
		return err
	}
	return im.setAttributes(name, h)
}

func isDir(name string) bool {
	info, err := os.Stat(name)
	return err == nil && info.IsDir()
}

// makeDirs is like os.MkdirAll, but gives what it makes to the owner.
func (im importer) makeDirs(dir string) error {
	if isDir(dir) {
		return nil
	}
	if err := im.makeDirs(path.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); errors.Is(err, fs.ErrExist) {
		return wire.Invalid.Errorf("%s is not a directory", dir)
	} else if err != nil {
		return err
	}
	return errors.Join(os.Chown(dir, im.uid, im.gid), os.Chmod(dir, 0o755))
}

func createEntry(name string, h *tar.Header, content io.Reader) error {
	switch h.Typeflag {
	case tar.TypeDir:
		return os.Mkdir(name, 0o700)
	case tar.TypeSymlink:
		return os.Symlink(h.Linkname, name)
	case tar.TypeFifo:
		return os.NewSyscallError("mkfifo", unix.Mkfifo(name, 0o600))
	case tar.TypeReg, tar.TypeGNUSparse:
		f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		_, err = io.Copy(f, content)
		return errors.Join(err, f.Close())
	}
	return wire.Invalid.Errorf("%s is a device, which no sandbox may make", name)
}

// setAttributes sets the owner first, since that clears set-ID bits and capabilities.
func (im importer) setAttributes(name string, h *tar.Header) error {
	uid, gid := h.Uid, h.Gid
	if im.hasOwner {
		uid, gid = im.uid, im.gid
	}
	if err := os.Lchown(name, uid, gid); errors.Is(err, unix.EINVAL) {
		return wire.Invalid.Errorf("%s cannot belong to %d:%d: a namespace sandbox has only the IDs up to 65535", name, uid, gid)
	} else if err != nil {
		return err
	}
	if h.Typeflag == tar.TypeSymlink {
		at := unix.NsecToTimeval(h.ModTime.UnixNano())
		return os.NewSyscallError("lutimes", unix.Lutimes(name, []unix.Timeval{at, at}))
	}
	if err := os.Chmod(name, h.FileInfo().Mode()); err != nil {
		return err
	}
	for record, value := range h.PAXRecords {
		attribute, _ := strings.CutPrefix(record, "SCHILY.xattr.")
		if attribute == "security.capability" || strings.HasPrefix(attribute, "user.") || strings.HasPrefix(attribute, "system.posix_acl_") {
			if err := unix.Setxattr(name, attribute, []byte(value), 0); err != nil {
				return fmt.Errorf("set the attribute %s of %s: %w", attribute, name, err)
			}
		}
	}
	if h.Typeflag == tar.TypeDir {
		im.dirTimes[name] = h.ModTime
		return nil
	}
	return os.Chtimes(name, time.Time{}, h.ModTime)
}
