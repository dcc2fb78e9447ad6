// Package unixsock listens and dials on Unix sockets whose paths may be longer
// than the 107 bytes that the kernel takes.
package unixsock

import (
	"fmt"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Listen creates a socket at path. Closing the listener leaves the file there.
func Listen(path string) (listener *net.UnixListener, err error) {
	err = withShortName(path, func(addr *net.UnixAddr) error {
		listener, err = net.ListenUnix("unix", addr)
		return err
	})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	return listener, nil
}

// ListenFile is Listen for a socket that another process will accept on.
func ListenFile(path string) (*os.File, error) {
	listener, err := Listen(path)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	return listener.File()
}

// Dial connects to the socket at path.
func Dial(path string) (conn *net.UnixConn, err error) {
	err = withShortName(path, func(addr *net.UnixAddr) error {
		conn, err = net.DialUnix("unix", nil, addr)
		return err
	})
	return conn, err
}

// Pair returns the ends of a connection: ours, and one to hand to a child.
func Pair() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("create socket pair: %w", err)
	}
	// Only a non-blocking file can be closed under its reader.
	if err := unix.SetNonblock(fds[0], true); err != nil {
		_, _ = unix.Close(fds[0]), unix.Close(fds[1])
		return nil, nil, fmt.Errorf("create socket pair: %w", err)
	}
	return os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket"), nil
}

func withShortName(path string, use func(*net.UnixAddr) error) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	name := fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))
	if err := use(&net.UnixAddr{Net: "unix", Name: name}); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}
