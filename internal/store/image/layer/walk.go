package layer

import (
	"archive/tar"
	"errors"
	"fmt"
	"path"
	"strings"
)

// A trail is the directories from the root to where a walk has come.
type trail []step

type step struct {
	dir    *Node
	length int // of the path to it
}

func (t trail) here() step { return t[len(t)-1] }

// admit reports whether the last directory may have an entry of that name.
func (t trail) admit(name string) error {
	switch {
	case strings.HasPrefix(name, whiteoutPrefix):
		return errors.New("a whiteout cannot be a directory")
	case len(name) > maxName:
		return fmt.Errorf("a name is longer than the limit of %d bytes", maxName)
	case t.here().length+len(name) > maxPath:
		return fmt.Errorf("the path is longer than the limit of %d bytes", maxPath)
	case len(t) > MaxDepth:
		return fmt.Errorf("the path is deeper than the limit of %d levels", MaxDepth)
	}
	return nil
}

// walk returns the directory at dir, which is to hold name. Like an unpacker confined
// to root, it makes what is missing and follows the layer's own symbolic links.
func (b *Builder) walk(root *Node, dir, name string) (*Node, error) {
	t, links := trail{{dir: root}}, 0
	for dir != "" {
		var part string
		part, dir, _ = strings.Cut(dir, "/")
		if part == ".." && len(t) > 1 {
			t = t[:len(t)-1]
		}
		if part == "" || part == "." || part == ".." {
			continue
		}
		if err := t.admit(part); err != nil {
			return nil, err
		}
		next := t.here().dir.Children[part]
		switch {
		case next == nil || next.Type == whiteout:
			if err := b.charge(1, len(part)); err != nil {
				return nil, err
			}
			made := impliedDir()
			if next != nil {
				made.replace()
			}
			t.here().dir.Children[strings.Clone(part)], next = made, made
		case next.Type == tar.TypeSymlink:
			if links++; links > maxSymlinks {
				return nil, errors.New("too many levels of symbolic links")
			}
			if err := b.charge(0, len(next.link)); err != nil {
				return nil, err
			}
			if path.IsAbs(next.link) {
				t = t[:1]
			}
			dir = next.link + "/" + dir
			continue
		case !next.isDir():
			return nil, fmt.Errorf("%q is not a directory", part)
		}
		t = append(t, step{next, t.here().length + len(part) + 1})
	}
	if name == opaqueMarker {
		return t.here().dir, nil
	}
	return t.here().dir, t.admit(strings.TrimPrefix(name, whiteoutPrefix))
}
