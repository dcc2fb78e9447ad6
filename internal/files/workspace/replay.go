package workspace

import (
	"archive/tar"
	"bufio"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
)

// Write stores the baseline as [Tree.Save] does.
func (b Baseline) Write(w io.Writer) error {
	archive := tar.NewWriter(w)
	for _, name := range b.names() {
		if err := writeBaselineEntry(archive, name, b[name]); err != nil {
			return err
		}
	}
	return archive.Close()
}

// WriteChanges is like Write, for the files that are not the very ones of an earlier baseline from
// which b was made. One that b lacks is written as absent.
func (b Baseline) WriteChanges(w io.Writer, earlier Baseline) error {
	archive := tar.NewWriter(w)
	for _, name := range earlier.names() {
		if b[name].Mode != patch.Absent {
			continue
		}
		if err := archive.WriteHeader(baselineHeader(name, patch.Version{})); err != nil {
			return err
		}
	}
	for _, name := range b.names() {
		if b[name] == earlier[name] {
			continue
		}
		if err := writeBaselineEntry(archive, name, b[name]); err != nil {
			return err
		}
	}
	return archive.Close()
}

// Same reports whether two files have the same mode and content.
func Same(a, b patch.Version) bool { return a == b || new(comparer).same(a, b) }

// Revert makes the tree equal to the baseline. Files that are ignored, or are right
// already, are not touched. A missing file gets its time too. One that replaces another
// stays new, since something may have been built from that.
func (t Tree) Revert(baseline Baseline) error { return t.revert(baseline, NoFile) }

// revert takes the files for which isSame is true to be right already.
func (t Tree) revert(baseline Baseline, isSame func(name string) bool) error {
	var differing []string
	replaced := map[string]bool{}
	err := t.compare(baseline, isSame, func(name string, _, after patch.Version) error {
		differing = append(differing, name)
		if after.Mode == patch.Absent {
			return nil
		}
		replaced[name] = true
		return t.delete(name)
	})
	if err != nil {
		return err
	}
	for _, name := range differing {
		v, ok := baseline[name]
		if !ok {
			continue
		}
		err := t.restore(name, v)
		if err == nil && !replaced[name] && !v.Modified.IsZero() {
			err = tarfile.SetTime(t.Root, name, v.Modified)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Replay makes the tree the baseline plus a patch.
func (t Tree) Replay(baseline Baseline, changes io.Reader) error {
	if err := t.Revert(baseline); err != nil {
		return err
	}
	reader := patch.NewReader(changes)
	return reader.Each(func(h patch.Header) error {
		var old patch.Version
		switch {
		case h.New == patch.Absent:
			return t.delete(h.Path)
		case h.Old != patch.Absent:
			old = baseline[h.Path]
		}
		return t.put(h.Path, h.New, func(w io.Writer) error { return reader.Apply(w, old.Reader()) })
	})
}

// delete removes a file, and the directories that this empties, as git does.
func (t Tree) delete(name string) error {
	if err := t.Remove(name); err != nil {
		return err
	}
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		if err := t.Remove(dir); err != nil {
			break // it is not empty
		}
	}
	return nil
}

// MakeDirs makes a name and all above it real directories, whatever they were.
func (t Tree) MakeDirs(name string) error {
	if name == "." {
		return nil
	}
	if err := t.MakeDirs(path.Dir(name)); err != nil {
		return err
	}
	if info, err := t.Lstat(name); err == nil && info.IsDir() {
		return nil
	}
	if err := t.RemoveAll(name); err != nil {
		return err
	}
	return t.Mkdir(name, 0o755)
}

// put replaces whatever has that name.
func (t Tree) put(name string, mode patch.Mode, fill func(io.Writer) error) error {
	if err := t.MakeDirs(path.Dir(name)); err != nil {
		return err
	}
	if err := t.RemoveAll(name); err != nil {
		return err
	}
	if mode == patch.Link {
		var target linkTarget
		if err := fill(&target); err != nil {
			return err
		}
		return t.Symlink(target.text.String(), name)
	}
	file, err := t.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, fs.FileMode(mode).Perm())
	if err != nil {
		return err
	}
	defer file.Close()
	buffer := bufio.NewWriter(file)
	if err := fill(buffer); err != nil {
		return err
	}
	if err := buffer.Flush(); err != nil {
		return err
	}
	return file.Close()
}

type linkTarget struct{ text strings.Builder }

func (l *linkTarget) Write(p []byte) (int, error) {
	if l.text.Len()+len(p) > 4096 {
		return 0, errors.New("the target of a link is too long")
	}
	return l.text.Write(p)
}

// Overlay copies all of another tree over this one, through none of its links.
func (t Tree) Overlay(from Tree) error {
	return from.Walk(func(name string, entry fs.DirEntry) (bool, error) {
		if entry.IsDir() {
			return true, t.MakeDirs(name)
		}
		return false, from.Use(name, func(v patch.Version) error { return t.restore(name, v) })
	})
}

func (t Tree) restore(name string, v patch.Version) error {
	return t.put(name, v.Mode, func(w io.Writer) error {
		_, err := io.Copy(w, v.Reader())
		return err
	})
}
