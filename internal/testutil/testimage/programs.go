package testimage

import (
	"archive/tar"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
)

// WithPrograms adds to base a layer of host programs or directories, at the paths
// they have on the host, with the shared libraries they need. A name without a slash
// is looked up on PATH. Symbolic links are replaced by what they point to, so that
// the layer does not depend on how the host arranges /bin and /lib.
func WithPrograms(base v1.Image, paths ...string) (v1.Image, error) {
	var c copier
	for _, path := range paths {
		var err error
		if !strings.Contains(path, "/") {
			path, err = exec.LookPath(path)
			if err != nil {
				return nil, err
			}
		}
		path, err = filepath.Abs(path)
		if err != nil {
			return nil, err
		}
		if err := c.copy(path); err != nil {
			return nil, err
		}
	}
	return c.appendTo(base)
}

// Python returns Busybox plus the distribution's Python, as python and python3, and
// its standard library without the tests and the tools for development.
func Python() (v1.Image, error) {
	const python = "/usr/bin/python3"
	out, err := exec.Command(python, "-I", "-c", "import sysconfig; print(sysconfig.get_path('stdlib'))").Output()
	if err != nil {
		return nil, fmt.Errorf("run %s: %w: install the package python3", python, err)
	}
	base, err := Busybox()
	if err != nil {
		return nil, err
	}
	c := copier{skip: pythonBulk.MatchString}
	for _, path := range []string{python, strings.TrimSpace(string(out))} {
		if err := c.copy(path); err != nil {
			return nil, err
		}
	}
	if err := c.add(File{Name: "usr/bin/python", Type: tar.TypeSymlink, Link: "python3"}, time.Unix(0, 0)); err != nil {
		return nil, err
	}
	return c.appendTo(base)
}

var pythonBulk = regexp.MustCompile(`^(tests?|idlelib|tkinter|turtledemo|lib2to3|ensurepip|distutils|pydoc_data|` +
	`config-.*|_(test|tkinter|dbm|gdbm).*|.*\.opt-\d\.pyc)$`)

// A copier builds a layer from host files.
type copier struct {
	builder
	skip    func(name string) bool // entries of directories to leave out; may be nil
	seen    map[string]bool
	dynamic []string      // the files that need libraries
	open    []fs.FileInfo // the directories being copied, to notice a link back to one
}

// copy adds path and all below it. Times are kept, because Python compares them with
// those in its .pyc files. Parents are left implied, and so stay as the base has them.
func (c *copier) copy(path string) error {
	if c.seen[path] {
		return nil
	}
	if c.seen == nil {
		c.seen = map[string]bool{}
	}
	c.seen[path] = true
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	f := File{Name: path[1:], Mode: int64(info.Mode().Perm())}
	switch {
	case info.Mode().IsRegular():
		body, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if needsLibraries(path) {
			c.dynamic = append(c.dynamic, path)
		}
		f.Body = string(body)
		return c.add(f, info.ModTime())
	case !info.IsDir(), slices.ContainsFunc(c.open, func(o fs.FileInfo) bool { return os.SameFile(o, info) }):
		return nil
	}
	f.Type = tar.TypeDir
	if err := c.add(f, info.ModTime()); err != nil {
		return err
	}
	c.open = append(c.open, info)
	defer func() { c.open = c.open[:len(c.open)-1] }()
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	for _, e := range entries {
		if c.skip != nil && c.skip(e.Name()) {
			continue
		}
		if err := c.copy(filepath.Join(path, e.Name())); err != nil && !os.IsNotExist(err) { // a dangling link
			return err
		}
	}
	return nil
}

// library matches a path in the output of ldd.
var library = regexp.MustCompile(`(/\S+) \(0x`)

// appendTo adds the libraries that the copied files need, and puts the layer on base.
func (c *copier) appendTo(base v1.Image) (v1.Image, error) {
	if len(c.dynamic) > 0 {
		out, err := exec.Command("ldd", c.dynamic...).Output()
		if err != nil {
			return nil, fmt.Errorf("find shared libraries with ldd: %w", err)
		}
		for _, match := range library.FindAllSubmatch(out, -1) {
			path := filepath.Clean(string(match[1]))
			if err := c.copy(path); err != nil {
				return nil, err
			}
			// The C library loads this one only when a thread exits, so ldd omits it.
			if filepath.Base(path) == "libc.so.6" {
				if err := c.copy(filepath.Join(filepath.Dir(path), "libgcc_s.so.1")); err != nil && !os.IsNotExist(err) {
					return nil, err
				}
			}
		}
	}
	layer, err := c.layer()
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}
