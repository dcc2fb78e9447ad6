package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// create makes the directory if need be, and locks it. Between those two steps it
// would look like debris, so it holds off sweeps with a shared lock on the parent.
func (d Dir) create() (owner *os.File, err error) {
	parent := filepath.Dir(string(d))
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	gate, err := awaitLock(parent, unix.LOCK_SH)
	if err != nil {
		return nil, err
	}
	defer gate.Close()
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return nil, err
	}
	return tryLock(string(d))
}

func (d Dir) hasState() bool {
	_, err := os.Stat(d.statePath())
	return !errors.Is(err, fs.ErrNotExist)
}

// sweepDebris removes the directories of those who died while making or removing one.
func (h Host) sweepDebris() (err error) {
	entries, _ := os.ReadDir(h.path("sandboxes"))
	for _, entry := range entries {
		if dir := Dir(h.path("sandboxes", entry.Name())); !dir.hasState() {
			err = errors.Join(err, dir.removeIfDebris())
		}
	}
	return err
}

func (d Dir) removeIfDebris() error {
	gate, err := awaitLock(filepath.Dir(string(d)), unix.LOCK_EX)
	if err != nil {
		return fmt.Errorf("sweep %s: %w", d, err)
	}
	defer gate.Close()
	if owner, err := tryLock(string(d)); err == nil { // or else it is in use, or gone
		defer owner.Close()
		if !d.hasState() {
			return d.Remove()
		}
	}
	return nil
}
