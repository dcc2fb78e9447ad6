package layer

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
)

// The limits of one filesystem.
const (
	MaxSize     = 32 << 30 // file contents; tar2ext4 writes wrong extents for a file past 42 GiB
	MaxEntries  = 1 << 20
	MaxDepth    = 256
	maxMetadata = 256 << 20 // names, link targets and extended attributes
	maxPath     = 4095
	maxName     = 255
	maxSymlinks = 40 // followed for one name, as in Linux
)

// The names by which an archive deletes from lower layers. See "Whiteouts" in the
// OCI image specification.
const (
	whiteoutPrefix = ".wh."
	aufsPrefix     = ".wh..wh." // the private files of Docker's first storage driver
	opaqueMarker   = ".wh..wh..opq"
)

// A Builder makes one filesystem from one or more archives. After an error it is of
// no further use.
type Builder struct {
	root    *Node
	scratch *os.File
	buf     []byte

	size, entries, metadata int64
	allowance               int64 // the most that size may become
}

// ErrAllowance is the error of files that are larger than Allow permits.
var ErrAllowance = errors.New("the files, with their holes filled, exceed the disk limit")

// Allow bounds the size of the files that are added from now on. A short archive can
// describe long ones.
func (b *Builder) Allow(size int64) { b.allowance = b.size + size }

// NewBuilder returns a Builder that keeps file contents in scratch, an empty file.
func NewBuilder(scratch *os.File) *Builder {
	return &Builder{root: impliedDir(), scratch: scratch, buf: make([]byte, 256<<10), allowance: MaxSize}
}

// Root returns the tree of all that was added.
func (b *Builder) Root() *Node { return b.root }

// Add reads an uncompressed archive as a layer over those added before.
func (b *Builder) Add(archive io.Reader) error {
	root := impliedDir()
	err := tarfile.Each(archive, tarfile.NoLimit, func(h *tar.Header, content io.Reader) error {
		if err := b.addEntry(root, h, content); err != nil {
			return fmt.Errorf("entry %.200q: %w", h.Name, err)
		}
		return nil
	})
	if err != nil {
		return err
	}
	b.root = Merge(b.root, root)
	return endSparse(b.scratch)
}

func (b *Builder) addEntry(root *Node, h *tar.Header, body io.Reader) error {
	cost := len(h.Name) + len(h.Linkname)
	for key, value := range h.PAXRecords {
		cost += len(key) + len(value)
	}
	if err := b.charge(1, cost); err != nil {
		return err
	}
	// A name cannot climb out: ".." at the root is the root.
	parent, name := path.Split(path.Clean("/" + h.Name))
	if h.Typeflag == tar.TypeXGlobalHeader || name != opaqueMarker && strings.Contains(parent+name, "/"+aufsPrefix) {
		return nil
	}
	dir, err := b.walk(root, parent, name)
	if err != nil {
		return err
	}
	if target, ok := strings.CutPrefix(name, whiteoutPrefix); ok {
		return dir.hide(name, target)
	}
	n, err := b.node(root, h, body)
	if err != nil {
		return err
	}
	old := dir.Children[name]
	if name == "" {
		old = root
	}
	switch {
	case old.isDir() && n.isDir():
		old.Attrs, old.Implied = n.Attrs, false
	case name == "":
		return errors.New("the root must be a directory")
	default:
		if old != nil && n.isDir() {
			n.replace()
		}
		dir.Children[name] = n
	}
	return nil
}

// charge counts entries and the memory they take.
func (b *Builder) charge(entries int64, metadata int) error {
	b.entries += entries
	b.metadata += int64(metadata)
	switch {
	case b.entries > MaxEntries:
		return fmt.Errorf("the layer has more than the limit of %d entries", MaxEntries)
	case b.metadata > maxMetadata:
		return fmt.Errorf("the layer's names and attributes exceed the limit of %d MiB", maxMetadata>>20)
	}
	return nil
}

// hide applies a whiteout. It affects lower layers only, wherever it comes in its own.
func (n *Node) hide(marker, target string) error {
	switch old := n.Children[target]; {
	case marker == opaqueMarker:
		n.Opaque = true
	case target == "" || target == "." || target == "..":
		return errors.New("the whiteout names no file")
	case old == nil:
		n.Children[target] = &Node{Type: whiteout}
	case old.isDir():
		old.replace()
	}
	return nil
}

// node returns the file that h describes, and stores its contents.
func (b *Builder) node(root *Node, h *tar.Header, body io.Reader) (*Node, error) {
	if h.Typeflag == tar.TypeLink {
		return b.linkTarget(root, h.Linkname)
	}
	n := &Node{Type: h.Typeflag}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		if h.Size > MaxSize-b.size {
			return nil, fmt.Errorf("the layer's files exceed the limit of %d GiB", MaxSize>>30)
		}
		if h.Size > b.allowance-b.size {
			return nil, ErrAllowance
		}
		n.Type, n.offset, n.size = tar.TypeReg, b.size, h.Size
		b.size += h.Size
		if _, err := io.CopyBuffer(sparseWriter{b.scratch}, body, b.buf); err != nil {
			return nil, err
		}
	case tar.TypeDir:
		n.Children = map[string]*Node{}
	case tar.TypeSymlink:
		if h.Linkname == "" || len(h.Linkname) > maxPath {
			return nil, fmt.Errorf("a symbolic link needs a target of 1 to %d bytes", maxPath)
		}
		n.link = strings.Clone(h.Linkname) // or it would keep the whole header in memory
	case tar.TypeChar, tar.TypeBlock:
		if h.Devmajor < 0 || h.Devmajor >= 1<<12 || h.Devminor < 0 || h.Devminor >= 1<<20 {
			return nil, fmt.Errorf("device number %d:%d is out of range", h.Devmajor, h.Devminor)
		}
		n.major, n.minor = h.Devmajor, h.Devminor
		if h.Typeflag == tar.TypeChar && n.major == 0 && n.minor == 0 {
			return &Node{Type: whiteout}, nil // which is how overlayfs would take it
		}
	case tar.TypeFifo:
	default:
		return nil, fmt.Errorf("unknown entry type %q", h.Typeflag)
	}
	if min(h.Uid, h.Gid) < 0 || int64(max(h.Uid, h.Gid)) >= math.MaxUint32 {
		return nil, fmt.Errorf("owner %d:%d is out of range", h.Uid, h.Gid)
	}
	n.Attrs = Attrs{
		Mode: h.Mode & 0o7777, UID: h.Uid, GID: h.Gid,
		// tar2ext4 encodes other times wrongly.
		Sec: min(max(h.ModTime.Unix(), 0), math.MaxInt32), Nsec: int64(h.ModTime.Nanosecond()),
	}
	if n.Type == tar.TypeSymlink {
		n.Mode = 0o777
	}
	var err error
	n.Xattrs, err = xattrs(h.PAXRecords, n.Type)
	return n, err
}

func (b *Builder) linkTarget(root *Node, target string) (*Node, error) {
	parent, name := path.Split(path.Clean("/" + target))
	dir, err := b.walk(root, parent, name)
	if err != nil {
		return nil, err
	}
	n := dir.Children[name]
	if n == nil || n.isDir() || n.Type == whiteout {
		return nil, fmt.Errorf("hard link to %.200q, which is not a file earlier in the same layer", target)
	}
	return n, nil
}
