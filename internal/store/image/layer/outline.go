package layer

import (
	"encoding/gob"
	"io"
)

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
