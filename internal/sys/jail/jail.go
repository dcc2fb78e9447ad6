// Package jail starts the host's untrusted helpers: the gateway, the VMMs and
// the agent of a namespace sandbox. Each starts in its cgroup, under an ID of its
// own, in new namespaces, with a root that holds only what it was given.
package jail

import (
	"cmp"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

const readOnly = unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV

// A Jail describes a process to start.
type Jail struct {
	// Dir is where the root is assembled. The host sees only an empty directory.
	Dir   string
	Group cgroup.Group
	// ID is the process's user and group.
	ID int
	// UserNamespace makes the process root of a user namespace that maps
	// UserNamespaceSize IDs from ID on. Otherwise it can never gain a privilege.
	UserNamespace bool
	// EnterNetwork moves the calling thread to the process's network namespace.
	// If it is nil, the process gets an empty one.
	EnterNetwork func() error

	// Program is a path on the host. If it is dynamically linked, the jail gets the host's libraries.
	Program   string
	Args, Env []string
	// Files become descriptors 3 and up.
	Files []*os.File
	// Console adds one more descriptor, for the same pipe as standard output and error.
	Console bool
	// Stdin is /dev/null if it is nil.
	Stdin *os.File
	// Filters install seccomp filters on the calling thread, which then starts the process.
	Filters []func() error

	// Devices are the paths of character devices to provide.
	Devices []string
	Binds   []Bind
	// Populate, if not nil, adds to the root, which is its working directory.
	Populate func() error
}

// A Bind shows a file or directory of the host in a jail.
type Bind struct {
	From, To string
	Writable bool
}

func (b Bind) mount() error {
	attr := uint64(readOnly | unix.MOUNT_ATTR_NOEXEC)
	if b.Writable {
		attr &^= unix.MOUNT_ATTR_RDONLY
	}
	return mount.Bind(b.From, "."+b.To, attr)
}

// Start starts the process.
func (j Jail) Start() (*Process, error) {
	group, err := j.Group.Open()
	if err != nil {
		return nil, err
	}
	defer group.Close()
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	output, console, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer console.Close()
	if j.Console {
		j.Files = append(slices.Clone(j.Files), console)
	}

	p := &Process{name: filepath.Base(j.Program), done: make(chan struct{})}
	p.cmd = &exec.Cmd{
		Args:        append([]string{p.name}, j.Args...),
		Env:         append([]string{}, j.Env...), // not nil, which would pass ours on
		Stdin:       cmp.Or(j.Stdin, null),
		Stdout:      console,
		Stderr:      console,
		ExtraFiles:  j.Files,
		SysProcAttr: j.attributes(group),
	}
	// One thread enters the jail, starts the process there, and is discarded.
	err = thread.Do(func() (err error) {
		if err := j.Group.EnterThread(); err != nil {
			return err
		}
		if err := thread.RestoreTimers(); err != nil {
			return err
		}
		if j.EnterNetwork != nil {
			if err := j.EnterNetwork(); err != nil {
				return err
			}
		}
		p.cmd.Path, err = j.enterRoot()
		if err != nil {
			return err
		}
		if !j.UserNamespace {
			if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
				return fmt.Errorf("set no_new_privs: %w", err)
			}
		}
		for _, install := range j.Filters {
			if err := install(); err != nil {
				return err
			}
		}
		return p.cmd.Start()
	})
	if err != nil {
		_ = output.Close()
		return nil, fmt.Errorf("jail %s: %w", p.name, err)
	}
	go p.wait(output)
	return p, nil
}

func (j Jail) attributes(group *os.File) *syscall.SysProcAttr {
	attr := &syscall.SysProcAttr{
		Setsid:      true,
		UseCgroupFD: true,
		CgroupFD:    int(group.Fd()),
		Cloneflags:  unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		Credential:  &syscall.Credential{Uid: uint32(j.ID), Gid: uint32(j.ID)},
	}
	if j.EnterNetwork == nil {
		attr.Cloneflags |= unix.CLONE_NEWNET
	}
	if j.UserNamespace {
		attr.Cloneflags |= unix.CLONE_NEWUSER | unix.CLONE_NEWNS
		attr.UidMappings, attr.GidMappings = idMap(0, j.ID), idMap(0, j.ID)
		attr.GidMappingsEnableSetgroups = true
		attr.Credential = &syscall.Credential{}
	}
	return attr
}

// enterRoot builds the jail's root, moves the calling thread into it, and returns
// the program's path there.
func (j Jail) enterRoot() (string, error) {
	if err := unix.Unshare(unix.CLONE_FS | unix.CLONE_NEWNS); err != nil {
		return "", fmt.Errorf("create mount namespace: %w", err)
	}
	unix.Umask(0o022)
	if err := mount.Detach(); err != nil {
		return "", err
	}
	if err := mount.New("tmpfs", "jail", j.Dir, unix.MS_NOSUID, "mode=755,size=1m"); err != nil {
		return "", err
	}
	if err := unix.Chdir(j.Dir); err != nil {
		return "", err
	}

	program, err := addProgram(j.Program)
	if err != nil {
		return "", err
	}
	for _, device := range j.Devices {
		if err := addDevice(device); err != nil {
			return "", err
		}
	}
	for _, bind := range j.Binds {
		if err := bind.mount(); err != nil {
			return "", err
		}
	}
	if j.Populate != nil {
		if err := j.Populate(); err != nil {
			return "", err
		}
	}
	return program, mount.Pivot(".")
}

// addProgram puts a program in the working directory, and returns its path from there.
func addProgram(path string) (string, error) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return "", err
	}
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return "", err
	case info.Mode()&0o001 == 0:
		return "", fmt.Errorf("%s runs under an ID of its own, so it must be executable by all: chmod a+rx it", path)
	case unix.Access(path, unix.X_OK) != nil:
		return "", fmt.Errorf("%s is on a filesystem that is mounted noexec", path)
	}
	f, err := elf.Open(path)
	if err != nil {
		return "", fmt.Errorf("%s is not a Linux executable: %w", path, err)
	}
	defer f.Close()

	if !slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		name := filepath.Base(path)
		return "/" + name, mount.Bind(path, name, readOnly)
	}
	// A dynamic program finds its parts relative to where it is installed.
	for _, dir := range []string{"/usr", "/lib", "/lib64"} {
		if err := mount.Bind(dir, "."+dir, readOnly); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", err
		}
	}
	return path, mount.Bind(path, "."+path, readOnly)
}

// addDevice makes a node for one of the host's devices that anyone in the jail may use.
func addDevice(path string) error {
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil {
		return &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	if err := os.MkdirAll("."+filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := unix.Mknod("."+path, unix.S_IFCHR, int(stat.Rdev)); err != nil {
		return &fs.PathError{Op: "mknod", Path: path, Err: err}
	}
	return os.Chmod("."+path, 0o666)
}
