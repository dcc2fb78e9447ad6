package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/fork"
	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
)

const maxOpenFiles = 1 << 20

// Statuses that a shell gives a command that it could not start.
const (
	cannotExecute = 126
	notFound      = 127
)

// A launchConfig says what to execute, and how.
type launchConfig struct {
	Argv    []string
	Env     map[string]string
	WorkDir string
	User    account
	Seccomp seccomp.Profile
}

// A launchError says why a command could not be started.
type launchError struct {
	Message  string
	ExitCode int // as a shell would report it, or zero if it is not the command's fault
}

func (f *launchError) Error() string { return f.Message }

// asLaunchError returns the launchError that err wraps, or else one that is not the command's fault.
func asLaunchError(err error) *launchError {
	if failure, ok := errors.AsType[*launchError](err); ok {
		return failure
	}
	return &launchError{Message: err.Error()}
}

// asCommand runs f with the root, the working directory and the rights of a command.
func (w *workload) asCommand(config launchConfig, f func() error) error {
	return w.inWorkloadRoot(func() error {
		if !config.Seccomp.Privileged {
			if err := limitCapabilities(rootCapabilities(config.Seccomp.VM)); err != nil {
				return fmt.Errorf("limit capabilities: %w", err)
			}
		}
		if err := changeUser(config.User); errors.Is(err, unix.EINVAL) && !config.Seccomp.VM {
			return &launchError{Message: fmt.Sprintf("user %d: a namespace sandbox has only the IDs up to 65535", config.User.UID)}
		} else if err != nil {
			return &launchError{Message: fmt.Sprintf("become user %d: %v", config.User.UID, err)}
		}
		if err := unix.Chdir(config.WorkDir); err != nil {
			return &launchError{Message: fmt.Sprintf("working directory %s: %v", config.WorkDir, err)}
		}
		return f()
	})
}

// findProgram returns the path of a command's program, unless it is plain that it cannot be executed.
func (w *workload) findProgram(config launchConfig) (path string, err error) {
	err = w.asCommand(config, func() error {
		path, err = findCommand(config.Argv[0], config.Env["PATH"])
		if err != nil {
			return err
		}
		hasZero := func(text string) bool { return strings.ContainsRune(text, 0) }
		if slices.ContainsFunc(slices.Concat(config.Argv, environ(config.Env)), hasZero) {
			return explainExec(path, unix.EINVAL)
		}
		return checkExecutable(path)
	})
	return path, err
}

// launch forks a child that becomes the command. It runs on the launch thread.
func (w *workload) launch(config launchConfig, path string, s *streams) (*fork.Child, error) {
	for _, f := range s.child {
		// Lets any user open /dev/stdout.
		if err := f.Chown(config.User.UID, -1); err != nil {
			return nil, fmt.Errorf("hand standard input and output to user %d: %w", config.User.UID, err)
		}
	}
	script, err := config.script(path, s.isTerminal())
	if err != nil {
		return nil, err
	}
	return w.cgroup.startInside(script, s.child)
}

// script returns the calls that turn a child of the launch thread into the command. The
// audit leaves out all but the last.
func (config launchConfig) script(path string, hasTerminal bool) (*fork.Script, error) {
	filter, err := config.Seccomp.Filter().Program()
	if err != nil {
		return nil, err
	}
	s := new(fork.Script)
	s.Call("start a session", unix.SYS_SETSID)
	if hasTerminal {
		s.Call("take the terminal", unix.SYS_IOCTL, 0, unix.TIOCSCTTY, 1)
	}
	if !config.Seccomp.Privileged {
		// Only a member of the workload's cgroup can make that the root of a namespace.
		s.Call("make a cgroup namespace", unix.SYS_UNSHARE, unix.CLONE_NEWCGROUP)
	}
	addChangeOfUser(s, config.User, config.Seccomp)
	s.Call("working directory "+config.WorkDir, unix.SYS_CHDIR, s.String(config.WorkDir))
	// This comes last because the filter may refuse any of the calls above.
	s.Call("install seccomp filter", unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, fork.Pointer(s, filter))
	s.Exec(path, config.Argv, environ(config.Env))
	return s, nil
}

// awaitLaunch waits until a child has become the command. Its error is a *launchError.
func (w *workload) awaitLaunch(child *fork.Child, config launchConfig, path string) error {
	err := child.Await()
	if failed, ok := errors.AsType[*fork.Error](err); ok && failed.Purpose == fork.Execute {
		err = w.asCommand(config, func() error { return explainExec(path, failed.Errno) })
	}
	if err != nil {
		return asLaunchError(err)
	}
	return nil
}

// setResourceLimits sets the agent's own, which every command inherits.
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
	return "", &launchError{fmt.Sprintf("command %s: not found in the image's PATH, %s", name, searchPath), notFound}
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
	return &launchError{fmt.Sprintf("command %s: %s", path, reason), code}
}
