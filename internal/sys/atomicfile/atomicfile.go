// Package atomicfile replaces files so that a reader sees the old content or the
// new, never a part.
package atomicfile

import (
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// Write replaces the file at path with what fill writes, and syncs it first.
func Write(path string, mode fs.FileMode, fill func(io.Writer) error) error {
	f, err := os.CreateTemp(filepath.Dir(path), draftPrefix(path))
	if err != nil {
		return err
	}
	if err = fill(f); err == nil {
		err = errors.Join(f.Chmod(mode), f.Sync())
	}
	if err = errors.Join(err, f.Close()); err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		_ = os.Remove(f.Name())
	}
	return err
}

// WriteJSON replaces the file at path with v, indented and private to its owner.
func WriteJSON(path string, v any) error {
	return Write(path, 0o600, func(w io.Writer) error {
		enc := json.NewEncoder(w)
		enc.SetEscapeHTML(false)
		enc.SetIndent("", "  ")
		return enc.Encode(v)
	})
}

// Sweep removes what killed writers of path have left. A draft that has not changed for
// a minute is taken for that.
func Sweep(path string) (err error) {
	dir := filepath.Dir(path)
	entries, _ := os.ReadDir(dir) // there may be none yet
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), draftPrefix(path)) {
			continue
		}
		if info, infoErr := entry.Info(); infoErr == nil && time.Since(info.ModTime()) > time.Minute {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

func draftPrefix(path string) string { return "." + filepath.Base(path) + "." }
