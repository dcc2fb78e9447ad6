package embedded

import (
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// CheckExec checks that programs can be run from a directory, which need not exist yet.
func CheckExec(dir string) error {
	var stat unix.Statfs_t
	for unix.Statfs(dir, &stat) != nil && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	if stat.Flags&unix.ST_NOEXEC != 0 {
		return fmt.Errorf("%s is mounted noexec, and Paddock's programs run from the state directory; remount it with exec, or choose another state directory", dir)
	}
	return nil
}
