// Package fork starts a process that makes a list of system calls, and runs no other code.
// So it can do what package os has no option for, such as install a seccomp filter,
// without the cost of starting a Go program first.
package fork

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// A Script is the calls that a child makes. The child stops at the first that fails, repeats one
// that is interrupted, and exits with 0 after the last. The zero Script is empty.
type Script struct {
	calls    []call
	referred []any // what the calls' arguments point to
}

type call struct {
	purpose string
	number  uintptr
	args    [6]uintptr
}

// Call adds a system call. Purpose names it in an [Error].
func (s *Script) Call(purpose string, number uintptr, args ...uintptr) {
	c := call{purpose: purpose, number: number}
	copy(c.args[:], args)
	s.calls = append(s.calls, c)
}

// Pointer returns p as an argument for one of the script's calls.
func Pointer[T any](s *Script, p *T) uintptr {
	s.referred = append(s.referred, p) // which also puts it on the heap, where it does not move
	return uintptr(unsafe.Pointer(p))
}

// String returns text as an argument. It ends at its first zero byte, if it has one.
func (s *Script) String(text string) uintptr { return Pointer(s, &append([]byte(text), 0)[0]) }

func (s *Script) strings(texts []string) uintptr {
	list := make([]uintptr, len(texts)+1)
	for i, text := range texts {
		list[i] = s.String(text)
	}
	return Pointer(s, &list[0])
}

// Execute is the purpose of the call that [Script.Exec] adds.
const Execute = "execute"

// Exec adds the call that executes a program, and so ends [Child.Await].
func (s *Script) Exec(path string, argv, env []string) {
	s.Call(Execute, unix.SYS_EXECVE, s.String(path), s.strings(argv), s.strings(env))
}

// Ready adds a call that ends [Child.Await], for a child that executes no program.
func (s *Script) Ready() { s.closeRange(3, math.MaxUint32) }

func (s *Script) closeRange(first, last uintptr) {
	if first <= last {
		s.Call("close descriptors", unix.SYS_CLOSE_RANGE, first, last)
	}
}

// An Attr says how a child starts, before its script.
type Attr struct {
	// Namespaces is a set of CLONE_NEW flags.
	Namespaces uint64
	// Cgroup, if not nil, is the version 2 directory of the cgroup in which it is born.
	Cgroup *os.File
	// Join are files of further cgroups, which it enters by writing "0" to each.
	Join []*os.File
	// Stdio are the only files that it keeps. None may be among our own first three.
	Stdio [3]*os.File
}

// A Child is a process that runs a script.
type Child struct {
	*os.Process
	calls  []call
	report *os.File
}

// Start starts a child from the calling thread. The caller must call [Child.Await].
func (s *Script) Start(attr Attr) (*Child, error) {
	report, childEnd, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer childEnd.Close()
	reportFD := childEnd.Fd()

	var first Script
	first.Call("set the timer slack", unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(thread.UsualSlack))
	for _, f := range attr.Join {
		first.Call("enter a cgroup", unix.SYS_WRITE, f.Fd(), first.String("0"), 1)
	}
	for i, f := range attr.Stdio {
		first.Call("set a standard stream", unix.SYS_DUP3, f.Fd(), uintptr(i))
	}
	first.closeRange(3, reportFD-1)
	first.closeRange(reportFD+1, math.MaxUint32)
	calls := slices.Concat(first.calls, s.calls)

	// With the runtime's signal handlers gone, nothing can make the child run other Go code.
	args := cloneArgs{flags: attr.Namespaces | unix.CLONE_CLEAR_SIGHAND, exitSignal: uint64(unix.SIGCHLD)}
	if attr.Cgroup != nil {
		args.flags |= unix.CLONE_INTO_CGROUP
		args.cgroup = uint64(attr.Cgroup.Fd())
	}
	syscall.ForkLock.Lock()
	pid, errno := cloneAndRun(&args, calls, reportFD)
	syscall.ForkLock.Unlock()
	runtime.KeepAlive([]any{s, first, attr})
	if errno != 0 {
		_ = report.Close()
		return nil, os.NewSyscallError("clone3", errno)
	}
	process, _ := os.FindProcess(int(pid)) // it never fails on Unix
	return &Child{process, calls, report}, nil
}

// cloneArgs is the kernel's struct clone_args.
type cloneArgs struct {
	flags      uint64
	_          [3]uint64
	exitSignal uint64
	_          [5]uint64
	cgroup     uint64
}

// A failure is what a child reports.
type failure struct{ Call, Errno uint32 }

// cloneAndRun returns only in the parent. The child has a copy of our memory and no other thread,
// so it must not enter the runtime: no allocation, and no call that could grow the stack.
//
//go:nosplit
//go:norace
func cloneAndRun(args *cloneArgs, calls []call, reportFD uintptr) (pid uintptr, errno syscall.Errno) {
	pid, _, errno = syscall.RawSyscall6(unix.SYS_CLONE3, uintptr(unsafe.Pointer(args)), unsafe.Sizeof(*args), 0, 0, 0, 0)
	if errno != 0 || pid != 0 {
		return pid, errno
	}
	var status uintptr
	for i := 0; i < len(calls) && status == 0; {
		c := &calls[i]
		_, _, errno = syscall.RawSyscall6(c.number, c.args[0], c.args[1], c.args[2], c.args[3], c.args[4], c.args[5])
		switch errno {
		case 0:
			i++
		case unix.EINTR:
		default:
			f := failure{uint32(i), uint32(errno)}
			_, _, _ = syscall.RawSyscall6(unix.SYS_WRITE, reportFD, uintptr(unsafe.Pointer(&f)), unsafe.Sizeof(f), 0, 0, 0)
			status = 1
		}
	}
	for {
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, status, 0, 0, 0, 0, 0)
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT, status, 0, 0, 0, 0, 0) // if a filter refuses the other
	}
}

// An Error is the failure of one of a script's calls.
type Error struct {
	Purpose string
	Errno   syscall.Errno
}

func (e *Error) Error() string { return e.Purpose + ": " + e.Errno.Error() }

// Unwrap returns the error number.
func (e *Error) Unwrap() error { return e.Errno }

// Await waits until the child has executed a program, is ready or has ended. After an error, which is
// an [*Error] if a call failed, the child has been killed and waited for.
func (c *Child) Await() error {
	defer c.report.Close()
	var f failure
	err := binary.Read(c.report, binary.NativeEndian, &f)
	if errors.Is(err, io.EOF) {
		return nil
	}
	_ = c.Kill() // it has usually ended
	_, _ = c.Wait()
	if err != nil {
		return fmt.Errorf("read a new process's report: %w", err)
	}
	return &Error{c.calls[f.Call].purpose, syscall.Errno(f.Errno)}
}
