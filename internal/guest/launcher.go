package guest

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
)

const maxOpenFiles = 1 << 20

// Statuses that a shell gives a command that it could not start.
const (
	cannotExecute = 126
	notFound      = 127
)

// capabilities are the most that a workload's root has: enough to install
// packages and change users. CAP_SYS_BOOT only ends its own pid namespace.
const capabilities uint64 = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID |
	1<<unix.CAP_KILL | 1<<unix.CAP_SETGID | 1<<unix.CAP_SETUID | 1<<unix.CAP_SETPCAP | 1<<unix.CAP_SETFCAP |
	1<<unix.CAP_NET_BIND_SERVICE | 1<<unix.CAP_NET_RAW | 1<<unix.CAP_SYS_CHROOT | 1<<unix.CAP_SYS_BOOT |
	1<<unix.CAP_AUDIT_WRITE

// launchCapabilities are what the launcher needs for its last two steps.
//
// CAP_SYS_ADMIN installs a seccomp filter without no_new_privs, which would break sudo and
// file capabilities. CAP_SYS_NICE moves the launcher's other threads into the workload's
// cgroup: they still have every capability, and the cpuset controller of Linux 6.1 does
// not let a less privileged thread move them without it.
const launchCapabilities uint64 = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_SYS_NICE

type launchOrders struct {
	Argv    []string
	Env     map[string]string
	WorkDir string
	User    account
	Seccomp seccomp.Profile
	Doors   int // how many descriptors, from 4 on, lead to the workload's cgroup
	// DryRun has the launcher exit once it has found the command.
	DryRun bool
}

// launch is the life of a launcher. It returns only if it has not become the command.
func launch() error {
	obey(become)
	return nil
}

// become replaces this process with the command. It runs on the main thread.
func become(orders launchOrders) error {
	if err := unix.CloseRange(3, ^uint(0), unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return fmt.Errorf("mark descriptors close-on-exec: %w", err)
	}
	if err := setResourceLimits(); err != nil {
		return fmt.Errorf("set resource limits: %w", err)
	}
	for fd := range 3 {
		// Lets any user open /dev/stdout.
		if err := unix.Fchown(fd, orders.User.UID, -1); errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("user %d: a namespace sandbox has only the IDs up to 65535", orders.User.UID)
		} else if err != nil {
			return fmt.Errorf("hand standard input and output to user %d: %w", orders.User.UID, err)
		}
	}
	if !orders.Seccomp.Privileged {
		if err := limitCapabilities(); err != nil {
			return fmt.Errorf("limit capabilities: %w", err)
		}
	}
	if err := changeUser(orders.User); err != nil {
		return fmt.Errorf("become user %d: %w", orders.User.UID, err)
	}
	if err := unix.Chdir(orders.WorkDir); err != nil {
		return fmt.Errorf("working directory %s: %w", orders.WorkDir, err)
	}
	path, err := findCommand(orders.Argv[0], orders.Env["PATH"])
	if err != nil {
		return err
	}
	if orders.DryRun {
		return checkExecutable(path)
	}
	env := environ(orders.Env)

	if err := raiseLaunchCapabilities(); err != nil {
		return fmt.Errorf("raise the launcher's capabilities: %w", err)
	}
	// This comes late because the filter may refuse any of the calls above.
	if err := orders.Seccomp.Filter().InstallOnThread(); err != nil {
		return err
	}

	// This comes last because our own threads may be more than the cgroup allows.
	// Raw calls give the runtime no cause to start another.
	for door := range orders.Doors {
		self := byte('0')
		if _, _, errno := unix.RawSyscall(unix.SYS_WRITE, uintptr(4+door), uintptr(unsafe.Pointer(&self)), 1); errno != 0 {
			return fmt.Errorf("enter the workload's cgroup: %w", errno)
		}
	}
	return explainExec(path, syscall.Exec(path, orders.Argv, env))
}

func setResourceLimits() error {
	var files syscall.Rlimit
	if err := syscall.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return err
	}
	files.Max = min(files.Max, maxOpenFiles)
	files.Cur = files.Max
	// A core dump would go to the host's handler under namespace isolation.
	return errors.Join(syscall.Setrlimit(unix.RLIMIT_NOFILE, &files), syscall.Setrlimit(unix.RLIMIT_CORE, &syscall.Rlimit{}))
}

// limitCapabilities bounds what this thread has after execve, and what it uses until
// then. Like the two functions below it changes no other, since they do not survive.
func limitCapabilities() error {
	for c := uintptr(0); ; c++ {
		if capabilities>>c&1 == 1 {
			continue
		}
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, c, 0, 0, 0); errors.Is(err, unix.EINVAL) {
			break // past the kernel's last
		} else if err != nil {
			return err
		}
	}
	sets := [2]unix.CapUserData{{Effective: uint32(capabilities), Permitted: uint32(capabilities | launchCapabilities)}}
	return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
}

// raiseLaunchCapabilities makes launchCapabilities effective. Execve derives capabilities
// afresh from the bounding set and the user, so the command does not inherit them.
func raiseLaunchCapabilities() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	sets[0].Effective |= uint32(launchCapabilities)
	return unix.Capset(&header, &sets[0])
}

// changeUser leaves a user other than root no effective capability.
func changeUser(user account) error {
	if err := unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0); err != nil {
		return err
	}
	if err := unix.Setgroups(user.Groups); err != nil {
		return err
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETGID, uintptr(user.GID), 0, 0); errno != 0 {
		return errno
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETUID, uintptr(user.UID), 0, 0); errno != 0 {
		return errno
	}
	// A change of user resets this, and the other threads are still privileged.
	return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
}

// findCommand searches as a shell does. A file that cannot be executed is better
// than none, as it makes for a better error.
func findCommand(name, searchPath string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	var unusable string
	for _, dir := range filepath.SplitList(searchPath) {
		path := filepath.Join(dir, name)
		if info, err := os.Stat(path); err != nil || info.IsDir() {
			continue
		}
		if unix.Access(path, unix.X_OK) == nil {
			return path, nil
		}
		unusable = path
	}
	if unusable != "" {
		return unusable, nil
	}
	return "", &failure{fmt.Sprintf("command %s: not found in the image's PATH, %s", name, searchPath), notFound}
}

// checkExecutable foresees the commonest reasons for execve to fail.
func checkExecutable(path string) error {
	err := unix.Access(path, unix.X_OK)
	if info, statErr := os.Stat(path); err == nil && statErr == nil && !info.IsDir() {
		return nil
	}
	return explainExec(path, cmp.Or[error](err, unix.EACCES))
}

func explainExec(path string, err error) error {
	info, statErr := os.Stat(path)
	reason, code := err.Error(), cannotExecute
	switch {
	case errors.Is(statErr, fs.ErrNotExist):
		code = notFound
	case statErr != nil:
	case errors.Is(err, fs.ErrNotExist):
		reason, code = "its interpreter or dynamic loader is not in the image (or its #! line ends in a carriage return)", notFound
	case info.IsDir():
		reason = "is a directory"
	case errors.Is(err, fs.ErrPermission):
		reason = fmt.Sprintf("permission denied: it is not executable by this user (mode %04o)", info.Mode().Perm())
	case errors.Is(err, unix.ENOEXEC):
		reason += ": it is not a program for this architecture, and has no #! line"
	}
	return &failure{fmt.Sprintf("command %s: %s", path, reason), code}
}
