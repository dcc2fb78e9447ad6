package batch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// maxRecent is how many of a user's batches are remembered.
const maxRecent = 10

// recentDir holds a link to each remembered batch's directory, named for when it was made.
func recentDir() (string, error) {
	cache, err := os.UserCacheDir()
	return filepath.Join(cache, "paddock", "batches"), err
}

// Remember makes a batch's directory the first of [Recent].
func Remember(dir string) error {
	links, err := recentDir()
	if err != nil {
		return err
	}
	dir, err = filepath.Abs(dir)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(links, 0o700); err != nil {
		return err
	}
	if err := os.Symlink(dir, filepath.Join(links, fmt.Sprintf("%d-%d", time.Now().UnixNano(), os.Getpid()))); err != nil {
		return err
	}
	_, spent := readRecent()
	for _, link := range spent {
		_ = os.Remove(link) // another batch may have done so
	}
	return nil
}

// Recent returns the directories of the batches that this user ran last on this machine, latest first.
func Recent() []string {
	dirs, _ := readRecent()
	return dirs
}

// readRecent also returns the links that are of no more use.
func readRecent() (dirs, spent []string) {
	links, err := recentDir()
	if err != nil {
		return nil, nil
	}
	entries, _ := os.ReadDir(links) // there is none before the first batch
	for _, entry := range slices.Backward(entries) {
		link := filepath.Join(links, entry.Name())
		dir, err := os.Readlink(link)
		if err == nil {
			_, err = os.Stat(filepath.Join(dir, manifestFile))
		}
		if dir == "" || errors.Is(err, fs.ErrNotExist) || len(dirs) == maxRecent || slices.Contains(dirs, dir) {
			spent = append(spent, link)
		} else {
			dirs = append(dirs, dir)
		}
	}
	return dirs, spent
}
