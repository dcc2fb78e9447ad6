// Package self finds the running program, even after an upgrade has replaced or removed
// its file. A supervisor is always of the build that starts it, since another
// build could overlook a restriction in what it is handed.
package self

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"syscall"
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
	if !current { // only as a last resort, since ps then shows the process as "exe"
		cmd.Path = running
	}
	return cmd
}

// Identity returns a name for this program's file that no other build's has.
func Identity() (string, error) {
	var stat syscall.Stat_t
	if err := syscall.Stat(running, &stat); err != nil {
		return "", &fs.PathError{Op: "stat", Path: running, Err: err}
	}
	// Inode numbers are reused and packages set the modification time, so use the change time.
	return fmt.Sprintf("%x-%x-%x", stat.Ino, stat.Size, stat.Ctim.Nano()), nil
}
