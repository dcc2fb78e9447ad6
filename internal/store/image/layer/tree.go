// Package layer turns the tar archives of an image into ext4 filesystems that
// overlayfs can stack.
//
// An archive is hostile. It is read into a tree in memory, with the contents of its
// files end to end in one scratch file, so none of its names reaches the host's
// filesystem. The ext4 writer sees only that tree: every name once, parents first,
// and every value in range.
package layer

import (
	"archive/tar"
	"encoding/gob"
	"io"
)

// A Node is a file or a directory. The names of a hard link share one Node.
// Exported fields are those that an outline keeps.
type Node struct {
	Type byte // a tar type flag, or whiteout
	Attrs
	Children map[string]*Node

	Implied  bool // the directory has no entry of its own, so lower layers decide its Attrs
	Opaque   bool // the directory hides the contents of those below
	Replaces bool // the directory is Opaque, and takes no Attrs from below

	inherited    bool // Merge took the Attrs from below
	link         string
	major, minor int64
	offset, size int64 // of the contents, in the scratch file
}

// Attrs are what every kind of file has.
type Attrs struct {
	Mode     int64
	UID, GID int
	Sec      int64 // the time of modification
	Nsec     int64
	Xattrs   map[string]string // as ext4 stores them
}

// whiteout is the Type of a Node that deletes a name from lower layers.
const whiteout = 'w'

// impliedMode is the mode of a directory that no layer describes.
const impliedMode = 0o755

func impliedDir() *Node {
	return &Node{Type: tar.TypeDir, Attrs: Attrs{Mode: impliedMode}, Implied: true, Children: map[string]*Node{}}
}

func (n *Node) isDir() bool { return n != nil && n.Type == tar.TypeDir }

func (n *Node) replace() { n.Opaque, n.Replaces = true, true }

// Merge returns the one layer that has the effect of upper over lower. Either may be
// nil. It modifies both trees, and reuses their nodes.
func Merge(lower, upper *Node) *Node {
	switch {
	case upper == nil:
		return lower
	case lower == nil || !upper.isDir() || upper.Replaces:
		return upper
	case !lower.isDir():
		upper.replace()
		return upper
	}
	if upper.Implied {
		upper.Attrs, upper.Implied, upper.inherited = lower.Attrs, lower.Implied, true
	}
	upper.Replaces = lower.Replaces
	if !upper.Opaque {
		for name, child := range upper.Children {
			lower.Children[name] = Merge(lower.Children[name], child)
		}
		upper.Children, upper.Opaque = lower.Children, lower.Opaque
	}
	return upper
}

// Repairs returns a layer to put on top of those merged into n, or nil if they need none.
//
// An archive may hold tmp/x with no entry for tmp. Its filesystem must have that
// directory, and cannot copy it from below, because it is shared by images with
// different bases. Overlayfs shows the topmost directory's attributes, so /tmp would
// lose its mode. The repairs are those directories again, empty, as they should be.
func (n *Node) Repairs() *Node {
	children := map[string]*Node{}
	for name, child := range n.Children {
		if !child.isDir() {
			continue
		}
		if repair := child.Repairs(); repair != nil {
			children[name] = repair
		} else if child.inherited && !child.plain() {
			children[name] = &Node{Type: tar.TypeDir, Attrs: child.Attrs}
		}
	}
	if len(children) == 0 {
		return nil
	}
	return &Node{Type: tar.TypeDir, Attrs: n.Attrs, Children: children}
}

// plain reports whether a is like an implied directory's in all but time.
func (a Attrs) plain() bool {
	return a.Mode == impliedMode && a.UID == 0 && a.GID == 0 && len(a.Xattrs) == 0
}

// WriteOutline writes the part of a tree that Merge and Repairs need: its directories
// whole, and the names of its other files.
func WriteOutline(w io.Writer, root *Node) error {
	return gob.NewEncoder(w).Encode(root.outline())
}

// ReadOutline returns the tree that WriteOutline wrote.
func ReadOutline(r io.Reader) (*Node, error) {
	root := new(Node)
	return root, gob.NewDecoder(r).Decode(root)
}

func (n *Node) outline() *Node {
	if !n.isDir() {
		return &Node{Type: n.Type}
	}
	dir := *n
	dir.Children = make(map[string]*Node, len(n.Children))
	for name, child := range n.Children {
		dir.Children[name] = child.outline()
	}
	return &dir
}
