package vault

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// open opens a file without following any link that the job's author could have made.
func (id Identity) open(path string) (*os.File, error) {
	trusted, rest := "/", path
	if before, after, ok := strings.Cut(path, "/"+id.AllocID+"/"); ok {
		trusted, rest = filepath.Join("/", before, id.AllocID), after
	}
	dir, err := os.OpenFile(trusted, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	fd, err := unix.Openat2(int(dir.Fd()), rest, &unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
	if errors.Is(err, unix.ELOOP) {
		return nil, errors.New("its path has a symbolic link, and only the file that Nomad writes is accepted")
	}
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}
