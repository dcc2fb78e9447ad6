//go:build e2e

package node_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

func TestDoctorExaminesTheKernelAndTheStateDirectory(t *testing.T) {
	paddock := testbed.Paddock(t)
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	must(t, err)
	mounted := func(flags uintptr, options string) string {
		dir := t.TempDir()
		must(t, syscall.Mount("state", dir, "tmpfs", flags, options))
		t.Cleanup(func() { must(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
		return dir
	}
	for _, tc := range []struct {
		dir    string
		status int
		want   string
	}{
		{mounted(syscall.MS_NOEXEC, "mode=700"), 1, "remount it with exec"},
		{mounted(syscall.MS_RDONLY, "mode=700"), 1, "on a writable filesystem"},
		{mounted(0, "mode=700,size=8m"), 1, "has only 8MiB free"},
		{write(t, filepath.Join(t.TempDir(), "file"), ""), 1, "not a directory"},
		{mounted(0, "mode=777"), 0, "others than root can write"},
		{mounted(0, "mode=700"), 0, "is a tmpfs"},
	} {
		target.Run(t, target.Command(t, paddock, "doctor", "--state-dir", tc.dir, "--kernel", "/absent")).
			Want(tc.status, tc.want, "Linux "+strings.TrimSpace(string(release))+" (6.1 or later is needed)")
	}
}
