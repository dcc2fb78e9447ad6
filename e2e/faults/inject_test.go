//go:build e2e

package faults

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// injected is an error that nothing else gives, and that nothing takes for a missing feature.
const injected = unix.ENOTRECOVERABLE

// A fault changes the calling thread, and so all that it starts.
type fault func() error

// start starts a run under the fault, which reaches no other process.
func (f fault) start(t *testing.T, run *local.Run) {
	t.Helper()
	must(t, thread.Do(func() error {
		if f != nil {
			if err := f(); err != nil {
				return fmt.Errorf("inject the fault: %w", err)
			}
		}
		return run.Cmd.Start()
	}))
}

// failing has the kernel fail a system call.
func failing(call uint32) fault { return failingIf(call, 0, bpf.JumpGreaterOrEqual, 0) }

// failingIf does so when one of the arguments passes a test.
func failingIf(call, argument uint32, test bpf.JumpTest, value uint32) fault {
	const number, arguments = 0, 16 // in struct seccomp_data
	return seccomp.Filter{
		bpf.LoadAbsolute{Off: number, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: call, SkipFalse: 3},
		bpf.LoadAbsolute{Off: arguments + 8*argument, Size: 4},
		bpf.JumpIf{Cond: test, Val: value, SkipFalse: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(injected)},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW},
	}.InstallOnThread
}

// readOnly makes all that is mounted at or below dir so.
func readOnly(dir string) fault {
	return func() error {
		if err := unix.Unshare(unix.CLONE_FS | unix.CLONE_NEWNS); err != nil {
			return err
		}
		return unix.MountSetattr(unix.AT_FDCWD, dir, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	}
}

// standIn returns a PATH on which a program has other content.
func standIn(t *testing.T, program, content string) string {
	t.Helper()
	dir := t.TempDir()
	must(t, errors.Join(os.Chmod(dir, 0o755), os.WriteFile(filepath.Join(dir, program), []byte(content), 0o755)))
	return "PATH=" + dir + ":" + os.Getenv("PATH")
}
