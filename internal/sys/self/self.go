// Package self identifies the running program, even after an upgrade has replaced or removed its file.
package self

import (
	"fmt"
	"io/fs"
	"syscall"
)

const running = "/proc/self/exe"

// Identity returns a name for this program's file that no other build's has.
func Identity() (string, error) {
	var stat syscall.Stat_t
	if err := syscall.Stat(running, &stat); err != nil {
		return "", &fs.PathError{Op: "stat", Path: running, Err: err}
	}
	// Inode numbers are reused and packages set the modification time, so use the change time.
	return fmt.Sprintf("%x-%x-%x", stat.Ino, stat.Size, stat.Ctim.Nano()), nil
}
