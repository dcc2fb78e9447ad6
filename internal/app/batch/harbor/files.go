package harbor

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-git/go-git/v5/plumbing/format/gitignore"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	ignoreFile = ".harborignore"

	// These bound each artifact or directory of logs that is taken from a sandbox.
	maxFetched        = plan.GiB
	maxFetchedEntries = 100_000
)

// selectFiles returns the paths of what a sandbox gets of a task's tests or solution.
func selectFiles(taskDir, dir string) (map[string]bool, error) {
	top, selected := filepath.Join(taskDir, dir), map[string]bool{}
	var patterns []gitignore.Pattern
	err := filepath.WalkDir(top, func(file string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name, _ := filepath.Rel(top, file) // it is inside
		parts := strings.Split(path.Join(dir, name), "/")
		isIgnored := entry.Name() == ignoreFile || gitignore.NewMatcher(patterns).Match(parts, entry.IsDir())
		switch {
		case isIgnored && entry.IsDir():
			return fs.SkipDir
		case isIgnored:
			return nil
		case entry.Type() == fs.ModeSymlink:
			if target, err := os.Readlink(file); err != nil || !tarfile.StaysInside(name, target) {
				return fmt.Errorf("the link %.200q leads out of it: copy its target there", name)
			}
		case entry.IsDir():
			text, err := readText(taskDir, path.Join(dir, name, ignoreFile))
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("%s: %w", ignoreFile, err)
			}
			for line := range strings.SplitSeq(text, "\n") {
				if strings.TrimSpace(line) != "" && line[0] != '#' {
					patterns = append(patterns, gitignore.ParsePattern(line, parts))
				}
			}
		}
		selected[file] = true
		return nil
	})
	return selected, err
}

func hasWindowsShebang(script string) bool {
	if info, err := os.Stat(script); err != nil || !info.Mode().IsRegular() {
		return false
	}
	file, err := os.Open(script)
	if err != nil {
		return false
	}
	defer file.Close()
	line, _ := bufio.NewReader(file).ReadSlice('\n')
	return strings.HasPrefix(string(line), "#!") && strings.HasSuffix(string(line), "\r\n")
}

// pack returns an archive of a file or a directory under a name, which the caller closes.
// If selected is not nil, it has only those paths.
func pack(source, name string, selected map[string]bool) io.ReadCloser {
	r, w := io.Pipe()
	go func() {
		archive := tar.NewWriter(w)
		packer := tarfile.Packer{Skip: func(file string, _ fs.FileInfo) bool { return selected != nil && !selected[file] }}
		err := packer.Pack(archive, source, name)
		if err == nil {
			err = archive.Close()
		}
		w.CloseWithError(err)
	}()
	return r
}

var errTooMuch = fmt.Errorf("it is over the limit of %s or %d files", maxFetched, maxFetchedEntries)

// extract stores a sandbox's archive of one file or directory, under a name in root. It leaves out what
// the patterns exclude, special files, and links that lead out of the directory.
func extract(archive io.Reader, root *os.Root, name string, exclude []string) error {
	room, entries := int64(maxFetched), 0
	return tarfile.Each(archive, tarfile.NoLimit, func(header *tar.Header, content io.Reader) error {
		if err := tarfile.CheckName(path.Clean(header.Name)); err != nil {
			return err
		}
		entries++
		if header.Size > room || entries > maxFetchedEntries {
			return errTooMuch
		}
		room -= header.Size
		_, below, _ := strings.Cut(path.Clean(header.Name), "/")
		isSafeLink := header.Typeflag == tar.TypeSymlink && below != "" && tarfile.StaysInside(below, header.Linkname)
		if header.Typeflag != tar.TypeReg && header.Typeflag != tar.TypeDir && !isSafeLink || isExcluded(below, exclude) {
			return nil
		}
		if header.Typeflag == tar.TypeDir {
			header.Mode |= 0o700 // or a user other than root could not fill it
		}
		return tarfile.Extractor{Root: root, Symlinks: true, IgnoreUmask: true}.Extract(path.Join(name, below), header, content)
	})
}

// isExcluded reports whether a pattern matches any run of a path's elements, as for tar's --exclude.
func isExcluded(name string, patterns []string) bool {
	parts := strings.Split("./"+name, "/")
	return name != "" && slices.ContainsFunc(patterns, func(pattern string) bool {
		length := strings.Count(pattern, "/") + 1
		for i := range max(0, len(parts)-length+1) {
			if matches, _ := path.Match(pattern, strings.Join(parts[i:i+length], "/")); matches {
				return true
			}
		}
		return false
	})
}
