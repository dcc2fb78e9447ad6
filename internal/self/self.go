// Package self finds the running program, even after an upgrade has replaced or removed
// its file. A supervisor or gateway is always of the build that starts it, since another
// build could overlook a restriction in what it is handed.
package self

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/atomicfile"
)

const running = "/proc/self/exe"

// installed returns where the program was started from, and whether it is still there.
func installed() (path string, current bool) {
	path, _ = os.Executable() // without a path, nothing is there
	there, err := os.Stat(path)
	if err != nil {
		return path, false
	}
	ours, err := os.Stat(running)
	return path, err == nil && os.SameFile(there, ours)
}

// Command prepares another run of this program.
func Command(args ...string) *exec.Cmd {
	path, current := installed()
	cmd := &exec.Cmd{Path: path, Args: append([]string{path}, args...)}
	if !current { // only then, for ps would call every process "exe"
		cmd.Path = running
	}
	return cmd
}

// File returns a file with this program, for a jail, which cannot be given one that has lost
// its name. That is a copy under cacheDir if the installed one has changed.
func File(cacheDir string) (string, error) {
	path, current := installed()
	if current {
		return path, nil
	}
	program, err := os.Open(running)
	if err != nil {
		return "", err
	}
	defer program.Close()
	info, err := program.Stat()
	if err != nil {
		return "", err
	}
	// Inodes are reused, and packages fix the time of modification, but not that of change.
	stat := info.Sys().(*syscall.Stat_t)
	path = filepath.Join(cacheDir, fmt.Sprintf("self-%x-%x-%x", stat.Ino, stat.Size, stat.Ctim.Nano()), filepath.Base(path))
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return "", err
	}
	return path, atomicfile.Write(path, 0o555, func(w io.Writer) error {
		_, err := io.Copy(w, program)
		return err
	})
}
