// Package sysoverlay lets a test write to the system's directories, with no effect outside its testbed.
package sysoverlay

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// System covers /etc, /var/lib and more directories for the length of a test. They look
// the same, but for an empty /etc/paddock and state directory, and what is written is lost.
func System(t *testing.T, more ...string) {
	t.Helper()
	testenv.Need(t, testbed.Entered(), "root, for a testbed")
	// Unlike /tmp, this is seldom a tmpfs, on which sandboxes' disks would take memory.
	state, err := os.MkdirTemp("/var/tmp", "paddock-")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(state)) })

	// The testbed mounts these, and an overlay does not show the mounts below it.
	resolver := map[string][]byte{"/etc/hosts": nil, "/etc/resolv.conf": nil, "/etc/nsswitch.conf": nil}
	for path := range resolver {
		resolver[path], _ = os.ReadFile(path) // an empty one means what a missing one does
	}
	for _, dir := range append(more, "/etc", "/var/lib") {
		cover(t, dir)
	}
	for path, content := range resolver {
		must(t, errors.Join(os.RemoveAll(path), os.WriteFile(path, content, 0o644)))
	}
	must(t, errors.Join(os.RemoveAll("/etc/paddock"), os.Mkdir("/etc/paddock", 0o755), os.MkdirAll(sandbox.DefaultStateDir, 0o700)))
	mount(t, state, sandbox.DefaultStateDir, "", unix.MS_BIND, "")
}

func cover(t *testing.T, dir string) {
	layers, err := os.MkdirTemp("/run", "sysoverlay-") // which ends with the testbed
	must(t, err)
	upper, work := filepath.Join(layers, "upper"), filepath.Join(layers, "work")
	must(t, errors.Join(os.Mkdir(upper, 0o755), os.Mkdir(work, 0o755)))
	mount(t, "sysoverlay", dir, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", dir, upper, work))
}

func mount(t *testing.T, source, dir, kind string, flags uintptr, options string) {
	if err := unix.Mount(source, dir, kind, flags, options); err != nil {
		t.Fatalf("cover %s: %v", dir, err)
	}
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
