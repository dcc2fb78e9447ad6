package workspace

import (
	"archive/tar"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// A Selection says which regular files leave a sandbox. The guest applies it, and the
// host checks what arrives against it.
type Selection struct {
	// Globs have * and ** and no other syntax. One that matches a directory takes all
	// that is below it. A file is named as its glob is: absolutely, or from the working
	// directory.
	Globs []string
	// Bytes and Files bound the whole.
	Bytes int64
	Files int
}

var onlyStars = strings.NewReplacer(`\`, `\\`, `?`, `\?`, `[`, `\[`, `]`, `\]`, `{`, `\{`, `}`, `\}`)

// selects reports whether a file is selected, or a directory may have one that is.
func (s Selection) selects(name string, isDir bool) bool {
	return slices.ContainsFunc(s.Globs, func(glob string) bool {
		segments := strings.Split(onlyStars.Replace(path.Join(glob, "**")), "/")
		if isDir {
			segments = segments[:min(strings.Count(name, "/"), slices.Index(segments, "**"))+1]
		}
		return path.IsAbs(glob) == path.IsAbs(name) && doublestar.MatchUnvalidated(strings.Join(segments, "/"), name)
	})
}

// IsPlain reports whether a file of that name can leave a sandbox.
func IsPlain(name string) bool {
	const maxName = 1024
	relative := strings.TrimPrefix(name, "/")
	return fs.ValidPath(relative) && relative != "." && len(name) <= maxName && strings.Count(name, "/") <= maxDepth &&
		!strings.ContainsFunc(name, func(r rune) bool { return unicode.IsControl(r) || r == utf8.RuneError })
}

// reserve counts a file against the bounds, or says why it cannot leave.
func (s *Selection) reserve(name string, size int64) (refusal string) {
	switch {
	case !IsPlain(name):
		return "has no plain name"
	case !s.selects(name, false):
		return "was not asked for"
	case s.Files == 0:
		return "is over the limit on the number of files"
	case size > s.Bytes:
		return "is over the limit on their size"
	}
	s.Files--
	s.Bytes -= size
	return ""
}

// Omissions describes the files that matched and did not leave.
type Omissions struct {
	Count int
	First string
	// Lossy says that some were regular files.
	Lossy bool
}

func (o *Omissions) add(name, refusal string, regular bool) {
	o.Count++
	if o.First == "" || regular && !o.Lossy {
		o.First = fmt.Sprintf("%.200q %s", name, refusal)
	}
	o.Lossy = o.Lossy || regular
}

// Gather writes a tar archive of the selected files. Relative globs apply to dir, and
// absolute ones to root.
func (s Selection) Gather(w io.Writer, dir, root Tree) (omitted Omissions, err error) {
	archive := tar.NewWriter(w)
	gather := func(t Tree, prefix string) error {
		return t.Walk(func(name string, entry fs.DirEntry) (bool, error) {
			if selected := s.selects(prefix+name, entry.IsDir()); !selected || entry.IsDir() {
				return selected, nil
			}
			return false, t.Use(name, func(v patch.Version) error {
				if v.Mode == patch.Absent || v.Mode == patch.Link {
					omitted.add(prefix+name, "is not a regular file", false)
					return nil
				}
				refusal := s.reserve(prefix+name, v.Size)
				if refusal != "" {
					omitted.add(prefix+name, refusal, true)
					return nil
				}
				return writeEntry(archive, prefix+name, int64(v.Mode&0o777), v)
			})
		})
	}
	if err := gather(dir, ""); err != nil {
		return omitted, err
	}
	if err := gather(root, "/"); err != nil {
		return omitted, err
	}
	return omitted, archive.Close()
}
