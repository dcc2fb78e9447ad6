// Package initramfs writes the archive that a Linux kernel unpacks into its first
// root filesystem. It is an uncompressed "newc" cpio, because an emulated guest
// copies much faster than it inflates.
//
// The format is in the kernel's Documentation/driver-api/early-userspace/buffer-format.rst.
package initramfs

import (
	"bufio"
	"fmt"
	"io"
	"io/fs"
	"math"
	"path"
	"syscall"
)

// File is a regular file in the archive, owned by root.
type File struct {
	Name string // relative to the root, as in "modules/00-overlay.ko"
	Mode fs.FileMode
	Data []byte
}

// Write writes an archive of files, the directories above them and /dev/console,
// without which init starts with no standard streams. The same files always give
// the same bytes.
func Write(w io.Writer, files []File) error {
	a := archive{w: bufio.NewWriter(w), dirs: map[string]bool{".": true}}
	a.add(entry{name: "dev/console", mode: syscall.S_IFCHR | 0o600, major: 5, minor: 1})
	for _, f := range files {
		if !fs.ValidPath(f.Name) || f.Name == "." {
			return fmt.Errorf("initramfs: %q is not a clean relative path", f.Name)
		}
		if int64(len(f.Data)) > math.MaxUint32 {
			return fmt.Errorf("initramfs: %s is over the format's limit of 4 GiB", f.Name)
		}
		a.add(entry{name: f.Name, mode: syscall.S_IFREG | uint32(f.Mode.Perm()), data: f.Data})
	}
	a.add(entry{name: "TRAILER!!!"})
	return a.w.Flush()
}

type entry struct {
	name         string
	mode         uint32
	major, minor uint32 // of a device node
	data         []byte
}

// archive leaves write errors to its bufio.Writer, which keeps the first for Flush.
type archive struct {
	w     *bufio.Writer
	dirs  map[string]bool
	inode uint32
}

func (a *archive) add(e entry) {
	// The kernel does not make missing directories; it drops the file.
	if dir := path.Dir(e.name); !a.dirs[dir] {
		a.dirs[dir] = true
		a.add(entry{name: dir, mode: syscall.S_IFDIR | 0o755})
	}
	a.inode++
	const uid, gid, links, mtime, device, checksum = 0, 0, 1, 0, 0, 0
	header := []byte("070701")
	for _, field := range []uint32{
		a.inode, e.mode, uid, gid, links, mtime, uint32(len(e.data)),
		device, device, e.major, e.minor, uint32(len(e.name) + 1), checksum,
	} {
		header = fmt.Appendf(header, "%08X", field)
	}
	a.writeAligned(append(header, e.name+"\x00"...))
	a.writeAligned(e.data)
}

func (a *archive) writeAligned(b []byte) {
	_, _ = a.w.Write(b)
	_, _ = a.w.Write(make([]byte, -len(b)&3))
}
