package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
)

// SuperviseCommand is a supervisor's first argument. The next is its directory, for ps to show.
const SuperviseCommand = "supervise"

// starterFD is a supervisor's socket to its starter, which sends a Brief and then an
// Assignment. Both are of one build, so these are no stored format.
const starterFD = 3

// maxMessage is more than the paths of the deepest image take.
const maxMessage = 64 << 10

// A Brief tells a new supervisor what to prepare.
type Brief struct {
	Outline
	// Dir is where it prepares: its sandbox's directory, or a spare's own.
	Dir Dir
}

// Cgroup names the cgroup of the supervisor that prepares in d.
func (d Dir) Cgroup() (cgroup.Group, error) { return cgroup.At("paddock/" + filepath.Base(string(d))) }

// An Assignment gives a supervisor its sandbox.
type Assignment struct {
	// Dir has the manifest.
	Dir Dir
	// Control is listening.
	Control *os.File
	Stdio
}

// A launched is a supervisor's process, as its starter sees it.
type launched struct {
	pid    int
	conn   *net.UnixConn
	reaped chan struct{} // closed when the process has been waited for
}

// launch starts a supervisor, which begins to prepare at once.
func launch(brief Brief, stderr *os.File) (_ *launched, err error) {
	if err := ebpf.MountStore(); err != nil {
		return nil, err
	}
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	theirs := os.NewFile(uintptr(ends[1]), "starter")
	defer theirs.Close()
	l := &launched{reaped: make(chan struct{})}
	l.conn, err = adoptSocket(ends[0])
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = l.conn.Close()
		}
	}()
	if err := l.send(brief); err != nil {
		return nil, err
	}

	build, err := embedded.Install(brief.Host.KernelCacheDir())
	if err != nil {
		return nil, err
	}
	title := string(brief.Dir)
	if brief.IsSpare() {
		title += strings.Repeat(" ", maxIDLength) // room for the directory that it will be assigned
	}
	cmd := build.Supervisor(SuperviseCommand, title)
	if brief.Alloc != "" {
		cmd.Env = append(cmd.Environ(), AllocVariable+"="+brief.Alloc)
	}
	if stderr != nil {
		cmd.Stderr = stderr
	}
	cmd.ExtraFiles = []*os.File{theirs}
	// When the first process of a pid namespace dies, the kernel kills the rest.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNS}
	if err := cmd.Start(); err != nil {
		build.Close()
		return nil, fmt.Errorf("start the supervisor: %w", err)
	}
	l.pid = cmd.Process.Pid
	go func() {
		_ = cmd.Wait() // the stored result says how it ended
		build.Close()
		close(l.reaped)
	}()
	return l, nil
}

func adoptSocket(fd int) (*net.UnixConn, error) {
	file := os.NewFile(uintptr(fd), "socket")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	return conn.(*net.UnixConn), nil
}

func (l *launched) send(message any, files ...*os.File) error {
	data, err := json.Marshal(message)
	if err != nil {
		return err
	}
	var fds []int
	for _, f := range files {
		fds = append(fds, int(f.Fd()))
	}
	if _, _, err := l.conn.WriteMsgUnix(data, unix.UnixRights(fds...), nil); err != nil {
		return fmt.Errorf("instruct the supervisor: %w", err)
	}
	return nil
}

// assign gives the supervisor the sandbox in dir, and hangs up. No stream of stdio may be nil.
func (l *launched) assign(dir Dir, lock, control, log *os.File, stdio Stdio) error {
	defer l.conn.Close()
	return l.send(dir, lock, control, log, stdio.Stdin, stdio.Stdout, stdio.Stderr)
}

// A Starter is a supervisor's connection to the process that started it.
type Starter struct{ conn *net.UnixConn }

// spareLock is a spare's lock on its own directory, which it holds for life.
var spareLock *os.File //nolint:unused // a file that is collected is closed

// MeetStarter returns this supervisor's starter, and what that wants prepared. A spare makes
// its own directory, so that a keeper that dies leaves none.
func MeetStarter() (_ *Starter, brief Brief, err error) {
	conn, err := adoptSocket(starterFD)
	if err != nil {
		return nil, brief, fmt.Errorf("only paddock itself starts supervisors: %w", err)
	}
	s := &Starter{conn}
	if _, err := s.receive(&brief); err != nil {
		return nil, brief, err
	}
	if brief.IsSpare() {
		spareLock, err = brief.Dir.create()
	}
	return s, brief, err
}

func (s *Starter) receive(message any) (fds []int, err error) {
	const maxFiles = 6
	data, rights := make([]byte, maxMessage), make([]byte, unix.CmsgSpace(4*maxFiles))
	n, rightsSize, flags, _, err := s.conn.ReadMsgUnix(data, rights)
	switch {
	case err != nil:
		return nil, err
	case n == 0:
		return nil, io.EOF
	case flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0:
		return nil, errors.New("the starter's message was cut short")
	}
	if rightsSize > 0 {
		controls, err := unix.ParseSocketControlMessage(rights[:rightsSize])
		if err != nil {
			return nil, err
		}
		fds, err = unix.ParseUnixRights(&controls[0])
		if err != nil {
			return nil, err
		}
	}
	return fds, json.Unmarshal(data[:n], message)
}

// AwaitAssignment returns this supervisor's sandbox, to whose log its standard error goes from
// then on. The error is io.EOF if the starter has gone, or has no use for this spare.
func (s *Starter) AwaitAssignment() (a Assignment, err error) {
	defer s.conn.Close()
	fds, err := s.receive(&a.Dir)
	if err != nil {
		return a, err
	}
	file := func(i int, name string) *os.File { return os.NewFile(uintptr(fds[i]), name) }
	a.Control = file(1, "control socket") // the first has the directory locked, and is never closed
	a.Stdio = Stdio{file(3, "standard input"), file(4, "standard output"), file(5, "standard error")}
	defer unix.Close(fds[2])
	return a, os.NewSyscallError("dup3", unix.Dup3(fds[2], unix.Stderr, 0))
}

// Withdraw tells the keeper of a spare not to use it. An assignment may be on its way all the same.
func (s *Starter) Withdraw() { _ = s.conn.CloseWrite() }
