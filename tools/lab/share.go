package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"
)

// startVirtiofsd serves this machine's root on listener. It first moves the calling
// thread, which must be locked, into a mount namespace where everything is read-only:
// older servers have no such option, and the lab's root could remount its own side.
func startVirtiofsd(ctx context.Context, listener *os.File, log *bytes.Buffer) (*exec.Cmd, error) {
	path, err := findVirtiofsd()
	if err != nil {
		return nil, err
	}
	cmd := child(ctx, log, path, virtiofsdArgs(path)...)
	cmd.ExtraFiles = []*os.File{listener}

	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return nil, fmt.Errorf("make a mount namespace: %w", err)
	}
	readOnly := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY, Propagation: unix.MS_SLAVE}
	if err := unix.MountSetattr(unix.AT_FDCWD, "/", unix.AT_RECURSIVE, &readOnly); err != nil {
		return nil, fmt.Errorf("make a read-only view of /: %w", err)
	}
	return cmd, start(cmd)
}

func findVirtiofsd() (string, error) {
	for _, name := range []string{"virtiofsd", "/usr/libexec/virtiofsd", "/usr/lib/qemu/virtiofsd"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("virtiofsd is missing; `make setup` installs it")
}

// virtiofsdArgs suits both the server that QEMU shipped until 7.2 and its successor.
// The lab may cache for ever, as every round trip is slow under emulation. So it may
// not see changes made while it runs.
func virtiofsdArgs(path string) []string {
	help, _ := exec.Command(path, "--help").CombinedOutput() // the old one exits with 1
	if !bytes.Contains(help, []byte("--shared-dir")) {
		return []string{"--fd=3", "-o", "source=/,sandbox=chroot,cache=always,log_level=warn"}
	}
	args := []string{"--fd=3", "--shared-dir=/", "--sandbox=none", "--cache=always", "--log-level=warn"}
	if flag := "--no-announce-submounts"; bytes.Contains(help, []byte(flag)) {
		args = append(args, flag) // an overlay cannot cross into them
	}
	return args
}
