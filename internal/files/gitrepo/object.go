package gitrepo

import (
	"bufio"
	"bytes"
	"compress/zlib"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// maxInMemory bounds an object or a file that is read whole.
const maxInMemory = 64 << 20

// dirMode is the mode of a tree's entry for another tree.
const dirMode patch.Mode = 0o40000

// An object is one whose content has not been read yet.
type object struct {
	kind string
	size int64
	open func() (io.ReadCloser, error)
}

func inMemory(kind string, content []byte) object {
	return object{kind, int64(len(content)), func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil }}
}

func (o object) bytes() ([]byte, error) {
	if o.size < 0 || o.size > maxInMemory {
		return nil, fmt.Errorf("an object of %d bytes is too large to unpack", o.size)
	}
	r, err := o.open()
	if err != nil {
		return nil, err
	}
	defer r.Close()
	content := make([]byte, o.size)
	_, err = io.ReadFull(r, content)
	return content, err
}

// openObjects adds a directory of objects, and those from which it borrows.
func (r *Repo) openObjects(dir string) error {
	const maxDirs, maxPacks = 16, 2000
	if slices.Contains(r.objectDirs, dir) || len(r.objectDirs) == maxDirs {
		return nil
	}
	r.objectDirs = append(r.objectDirs, dir)
	for _, entry := range r.list(dir + "/pack") {
		if name, ok := strings.CutSuffix(entry.Name(), ".idx"); ok && len(r.packs) < maxPacks {
			p, err := r.openPack(dir + "/pack/" + name)
			if errors.Is(err, fs.ErrNotExist) {
				continue // git is writing or removing it
			} else if err != nil {
				return err
			}
			r.packs = append(r.packs, p)
		}
	}
	for line := range strings.Lines(string(r.read(dir + "/info/alternates"))) {
		alternate := strings.TrimSpace(line)
		if path.IsAbs(alternate) && r.root.Name() != "/" {
			r.hasUnreachable = true
		} else if err := r.openObjects(r.resolve(dir, alternate)); err != nil {
			return err
		}
	}
	return nil
}

// BorrowsFromOutside reports whether the repository's alternates lead out of a directory of the root.
func (r *Repo) BorrowsFromOutside(top string) bool {
	return r.hasUnreachable || slices.ContainsFunc(r.objectDirs[1:], func(dir string) bool { return !isBelow(dir, top) })
}

// A location is an offset in a pack, or else the file of a loose object.
type location struct {
	pack   *pack
	offset int64
	file   string
}

func (r *Repo) locate(id string) (location, error) {
	if raw, err := hex.DecodeString(id); err == nil && len(raw) == r.idSize() {
		for _, p := range r.packs {
			if offset, ok := p.find(raw); ok {
				return location{pack: p, offset: offset}, nil
			}
		}
		for _, dir := range r.objectDirs {
			name := path.Join(dir, id[:2], id[2:])
			if _, err := r.root.Stat(name); err == nil {
				return location{file: name}, nil
			}
		}
	}
	return location{}, fmt.Errorf("the repository lacks object %.64s", id)
}

func (r *Repo) object(id string) (object, error) {
	at, err := r.locate(id)
	if err != nil {
		return object{}, err
	}
	if at.pack != nil {
		return r.unpack(at.pack, at.offset)
	}
	var o object
	o.open = func() (io.ReadCloser, error) {
		file, size, err := r.open(at.file)
		if err != nil {
			return nil, err
		}
		inflated, err := zlib.NewReader(io.NewSectionReader(file, 0, size))
		if err != nil {
			return nil, errors.Join(err, file.Close())
		}
		content := bufio.NewReader(inflated)
		header, _ := content.ReadSlice(0)
		if _, err := fmt.Sscanf(string(header), "%s %d\x00", &o.kind, &o.size); err != nil {
			return nil, errors.Join(err, file.Close())
		}
		return struct {
			io.Reader
			io.Closer
		}{content, file}, nil
	}
	content, err := o.open() // which gives the kind and the size
	if err != nil {
		return object{}, fmt.Errorf("object %s: %w", id, err)
	}
	return o, content.Close()
}

func (r *Repo) readObject(id, kind string) ([]byte, error) {
	o, err := r.object(id)
	if err != nil {
		return nil, err
	}
	if o.kind != kind {
		return nil, fmt.Errorf("object %s is not a %s", id, kind)
	}
	return o.bytes()
}

// Hash returns the name that the repository has, or would have, for a file's content.
func (r *Repo) Hash(v patch.Version) (string, error) { return r.hash("blob", v.Size, v.Reader()) }

func (r *Repo) hash(kind string, size int64, content io.Reader) (string, error) {
	sum := r.newHash()
	fmt.Fprintf(sum, "%s %d\x00", kind, size)
	_, err := io.CopyN(sum, content, size)
	return hex.EncodeToString(sum.Sum(nil)), err
}

// An Entry is what a tree has under some name. The zero value is nothing.
type Entry struct {
	Mode patch.Mode
	ID   string
}

// Use calls f with the content of an entry for a file or a link. Any other is absent.
func (r *Repo) Use(e Entry, f func(patch.Version) error) error {
	if e.Mode == patch.Absent || e.Mode == patch.Submodule || e.Mode == dirMode {
		return f(patch.Version{})
	}
	o, err := r.object(e.ID)
	if err != nil {
		return err
	}
	content := &rereader{object: o}
	defer content.close()
	return f(patch.Version{Mode: e.Mode, Content: content, Size: o.size})
}

// A rereader reads an object of any size. To go back, it inflates the object again.
type rereader struct {
	object
	stream io.ReadCloser
	at     int64
}

func (r *rereader) ReadAt(p []byte, offset int64) (int, error) {
	if r.stream == nil || offset < r.at {
		r.close()
		stream, err := r.open()
		if err != nil {
			return 0, err
		}
		r.stream, r.at = stream, 0
	}
	if _, err := io.CopyN(io.Discard, r.stream, offset-r.at); err != nil {
		return 0, err
	}
	n, err := io.ReadFull(r.stream, p)
	r.at = offset + int64(n)
	return n, err
}

func (r *rereader) close() {
	if r.stream != nil {
		_ = r.stream.Close() // it was only read
	}
}

// A Commit is a commit object, with the parts of it that link it to others.
type Commit struct {
	Text    []byte
	Tree    string
	Parents []string
	// Time is the committer's, in seconds.
	Time int64
}

// Commit reads a commit.
func (r *Repo) Commit(id string) (Commit, error) {
	text, err := r.readObject(id, "commit")
	if err != nil {
		return Commit{}, err
	}
	c := Commit{Text: text}
	headers, _, _ := bytes.Cut(text, []byte("\n\n"))
	for line := range strings.SplitSeq(string(headers), "\n") {
		switch name, value, _ := strings.Cut(line, " "); name {
		case "tree":
			c.Tree = value
		case "parent":
			c.Parents = append(c.Parents, value)
		case "committer":
			_, _ = fmt.Sscan(value[strings.LastIndex(value, ">")+1:], &c.Time) // without one it counts as old
		}
	}
	if !IsID(c.Tree) {
		return c, fmt.Errorf("commit %s has no tree", id)
	}
	return c, nil
}

// Peel follows annotated tags to a commit. It also returns the first tag, if there is one.
func (r *Repo) Peel(id string) (commit string, tag []byte, err error) {
	const maxTags = 16
	for range maxTags {
		o, err := r.object(id)
		if err != nil || o.kind == "commit" {
			return id, tag, err
		}
		if o.kind != "tag" {
			break
		}
		text, err := o.bytes()
		if err != nil {
			return "", nil, err
		}
		if tag == nil {
			tag = text
		}
		id, _, _ = strings.Cut(strings.TrimPrefix(string(text), "object "), "\n")
	}
	return "", nil, errors.New("it does not name a commit")
}

// tree reads one directory. That with no ID is empty.
func (r *Repo) tree(id string) (map[string]Entry, error) {
	entries := map[string]Entry{}
	if id == "" || id == r.objectID("tree", nil) { // git knows the empty tree without storing it
		return entries, nil
	}
	rest, err := r.readObject(id, "tree")
	for err == nil && len(rest) > 0 {
		about, after, _ := bytes.Cut(rest, []byte{0})
		octal, name, _ := strings.Cut(string(about), " ")
		mode, modeErr := strconv.ParseUint(octal, 8, 32)
		if modeErr != nil || len(after) < r.idSize() || name == "" || name == "." || name == ".." || strings.Contains(name, "/") {
			return nil, fmt.Errorf("tree %s is malformed", id)
		}
		entries[name], rest = Entry{canonical(patch.Mode(mode)), hex.EncodeToString(after[:r.idSize()])}, after[r.idSize():]
	}
	return entries, err
}

func (r *Repo) objectID(kind string, content []byte) string {
	id, _ := r.hash(kind, int64(len(content)), bytes.NewReader(content)) // which cannot fail
	return id
}

// canonical drops the permissions that old versions of git stored.
func canonical(mode patch.Mode) patch.Mode {
	switch kind := mode & 0o170000; {
	case kind == dirMode || kind == patch.Submodule || kind == patch.Link:
		return kind
	case mode&0o100 != 0:
		return patch.Executable
	}
	return patch.Regular
}

// A Change is a file, link or submodule that differs between two trees.
type Change struct {
	Path     string
	Old, New Entry
}

// The bounds of a tree, which can name another many times over.
const (
	maxDepth   = 2048
	maxEntries = 2_000_000
)

var errTreeSize = errors.New("a tree is too large or too deep")

// Diff compares two trees, and returns the changes by path. A tree with no ID is empty.
func (r *Repo) Diff(before, after string) ([]Change, error) {
	changes, err := r.diff(before, after)
	slices.SortFunc(changes, func(a, b Change) int { return strings.Compare(a.Path, b.Path) })
	return changes, err
}

// diff is Diff in no order.
func (r *Repo) diff(before, after string) (changes []Change, err error) {
	visited := 0
	var compare func(dir, before, after string, depth int) error
	compare = func(dir, before, after string, depth int) error {
		if before == after {
			return nil
		}
		old, oldErr := r.tree(before)
		all, newErr := r.tree(after)
		if err := errors.Join(oldErr, newErr); err != nil {
			return err
		}
		for name := range old {
			if _, kept := all[name]; !kept {
				all[name] = Entry{}
			}
		}
		visited += len(all) * (1 + len(dir)/256)
		if visited > maxEntries || depth > maxDepth {
			return errTreeSize
		}
		for name, entry := range all {
			oldFile, oldDir := old[name].split()
			newFile, newDir := entry.split()
			if oldFile != newFile {
				changes = append(changes, Change{dir + name, oldFile, newFile})
			}
			if oldDir == newDir {
				continue
			}
			if err := compare(dir+name+"/", oldDir, newDir, depth+1); err != nil {
				return err
			}
		}
		return nil
	}
	err = compare("", before, after, 0)
	return changes, err
}

func (e Entry) split() (file Entry, dir string) {
	if e.Mode == dirMode {
		return Entry{}, e.ID
	}
	return e, ""
}

// Files returns the files, links and submodules of a commit by path. With no ID there are none.
func (r *Repo) Files(commit string) (map[string]Entry, error) {
	if commit == "" {
		return map[string]Entry{}, nil
	}
	c, err := r.Commit(commit)
	if err != nil {
		return nil, err
	}
	changes, err := r.diff("", c.Tree)
	files := make(map[string]Entry, len(changes))
	for _, change := range changes {
		files[change.Path] = change.New
	}
	return files, err
}
