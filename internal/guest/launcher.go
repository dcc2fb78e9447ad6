package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
)

const maxOpenFiles = 1 << 20

// Statuses that a shell gives a command that it could not start.
const (
	cannotExecute = 126
	notFound      = 127
)

// A launchConfig tells a launcher what to execute, and how.
type launchConfig struct {
	Argv        []string
	Env         map[string]string
	WorkDir     string
	User        account
	Seccomp     seccomp.Profile
	CgroupFiles int // how many descriptors, from 4 on, it writes to in order to join the workload's cgroup
	// DryRun has the launcher exit once it has found the command.
	DryRun bool
}

// execCommand replaces this process with the command. It runs on the main thread.
func execCommand(config launchConfig) error {
	if err := unix.CloseRange(3, ^uint(0), unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return fmt.Errorf("mark descriptors close-on-exec: %w", err)
	}
	if err := setResourceLimits(config.Seccomp.VM); err != nil {
		return fmt.Errorf("set resource limits: %w", err)
	}
	for fd := range 3 {
		// Lets any user open /dev/stdout.
		if err := unix.Fchown(fd, config.User.UID, -1); errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("user %d: a namespace sandbox has only the IDs up to 65535", config.User.UID)
		} else if err != nil {
			return fmt.Errorf("hand standard input and output to user %d: %w", config.User.UID, err)
		}
	}
	if !config.Seccomp.Privileged {
		kept := capabilities
		if config.Seccomp.VM {
			kept = vmCapabilities
		}
		if err := limitCapabilities(kept); err != nil {
			return fmt.Errorf("limit capabilities: %w", err)
		}
	}
	if err := changeUser(config.User); err != nil {
		return fmt.Errorf("become user %d: %w", config.User.UID, err)
	}
	if err := unix.Chdir(config.WorkDir); err != nil {
		return fmt.Errorf("working directory %s: %w", config.WorkDir, err)
	}
	path, err := findCommand(config.Argv[0], config.Env["PATH"])
	if err != nil {
		return err
	}
	if config.DryRun {
		return checkExecutable(path)
	}
	env := environ(config.Env)

	if err := raiseCapabilities(launchCapabilities); err != nil {
		return fmt.Errorf("raise the launcher's capabilities: %w", err)
	}
	// This comes late because the filter may refuse any of the calls above.
	if err := config.Seccomp.Filter().InstallOnThread(); err != nil {
		return err
	}

	// This comes last because our own threads may be more than the cgroup allows.
	if err := joinCgroup(firstHelperFile, config.CgroupFiles); err != nil {
		return err
	}
	return explainExec(path, syscall.Exec(path, config.Argv, env))
}

func setResourceLimits(inVM bool) error {
	var files syscall.Rlimit
	if err := syscall.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return err
	}
	files.Max = min(files.Max, maxOpenFiles)
	files.Cur = files.Max
	// A core dump would go to the host's handler under namespace isolation.
	var core syscall.Rlimit
	if inVM {
		core.Max = unix.RLIM_INFINITY
	}
	return errors.Join(syscall.Setrlimit(unix.RLIMIT_NOFILE, &files), syscall.Setrlimit(unix.RLIMIT_CORE, &core))
}

// findCommand searches as a shell does. If it finds only a file that cannot be
// executed, it returns that, so that the error can say what is wrong with it.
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
	return "", &helperError{fmt.Sprintf("command %s: not found in the image's PATH, %s", name, searchPath), notFound}
}

// checkExecutable checks for the commonest reasons for execve to fail.
func checkExecutable(path string) error {
	if err := unix.Access(path, unix.X_OK); err != nil {
		return explainExec(path, err)
	}
	if info, err := os.Stat(path); err != nil || info.IsDir() {
		return explainExec(path, unix.EACCES)
	}
	return nil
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
	return &helperError{fmt.Sprintf("command %s: %s", path, reason), code}
}
