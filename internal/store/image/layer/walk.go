package layer

import (
	"archive/tar"
	"errors"
	"fmt"
	"path"
	"strings"
)

// A dirStack is the directories from the root to where a walk has come.
type dirStack []dirEntry

type dirEntry struct {
	dir    *Node
	length int // of the path to it
}

func (stack dirStack) top() dirEntry { return stack[len(stack)-1] }

// checkName refuses a name that the last directory cannot have.
func (stack dirStack) checkName(name string) error {
	switch {
	case strings.HasPrefix(name, whiteoutPrefix):
		return errors.New("a whiteout cannot be a directory")
	case len(name) > maxName:
		return fmt.Errorf("a name is longer than the limit of %d bytes", maxName)
	case stack.top().length+len(name) > maxPath:
		return fmt.Errorf("the path is longer than the limit of %d bytes", maxPath)
	case len(stack) > MaxDepth:
		return fmt.Errorf("the path is deeper than the limit of %d levels", MaxDepth)
	}
	return nil
}

// walk returns the directory at dir, which is to hold name. Like an unpacker confined
// to root, it makes what is missing and follows the layer's own symbolic links.
func (b *Builder) walk(root *Node, dir, name string) (*Node, error) {
	stack, links := dirStack{{dir: root}}, 0
	for dir != "" {
		var part string
		part, dir, _ = strings.Cut(dir, "/")
		if part == ".." && len(stack) > 1 {
			stack = stack[:len(stack)-1]
		}
		if part == "" || part == "." || part == ".." {
			continue
		}
		if err := stack.checkName(part); err != nil {
			return nil, err
		}
		next := stack.top().dir.Children[part]
		switch {
		case next == nil || next.Type == whiteout:
			if err := b.charge(1, len(part)); err != nil {
				return nil, err
			}
			implied := impliedDir()
			if next != nil {
				implied.replace()
			}
			stack.top().dir.Children[strings.Clone(part)], next = implied, implied
		case next.Type == tar.TypeSymlink:
			links++
			if links > maxSymlinks {
				return nil, errors.New("too many levels of symbolic links")
			}
			if err := b.charge(0, len(next.link)); err != nil {
				return nil, err
			}
			if path.IsAbs(next.link) {
				stack = stack[:1]
			}
			dir = next.link + "/" + dir
			continue
		case !next.isDir():
			return nil, fmt.Errorf("%q is not a directory", part)
		}
		stack = append(stack, dirEntry{next, stack.top().length + len(part) + 1})
	}
	if name == opaqueMarker {
		return stack.top().dir, nil
	}
	return stack.top().dir, stack.checkName(strings.TrimPrefix(name, whiteoutPrefix))
}
