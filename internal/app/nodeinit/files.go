package nodeinit

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

// newFiles makes files and their directories, replaces none, and can remove them again.
type newFiles struct{ made []string }

// exists is also true of a link that leads nowhere.
func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func (n *newFiles) mkdirAll(dir string) error {
	if exists(dir) {
		return nil
	}
	return n.create(dir, func() error { return os.Mkdir(dir, 0o755) })
}

// create calls put, which must leave a whole file at path or nothing.
func (n *newFiles) create(path string, put func() error) error {
	if exists(path) {
		return &fs.PathError{Op: "create", Path: path, Err: fs.ErrExist}
	}
	if err := n.mkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	if err := put(); err != nil {
		return err
	}
	n.made = append(n.made, path)
	return nil
}

func (n *newFiles) write(path string, mode fs.FileMode, content []byte) error {
	return n.create(path, func() error { return atomicfile.WriteFile(path, content, mode) })
}

func (n *newFiles) undo() error {
	for _, path := range slices.Backward(n.made) {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("undo the set-up: %w", err)
		}
	}
	return nil
}
