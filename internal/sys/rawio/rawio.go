// Package rawio reads and writes non-blocking sockets without telling Go's scheduler.
//
// A write to a local peer wakes that, which often takes the writer's processor. The runtime
// mistakes this for a call that blocks: it wakes another thread, and its monitor polls every
// 20 µs for more such calls.
package rawio

import (
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

// A Conn is a non-blocking socket, as those of package net are.
type Conn interface {
	io.ReadWriteCloser
	syscall.Conn
}

// New returns conn with its Read and Write replaced. They wait, and meet deadlines, as before.
func New(conn Conn) io.ReadWriteCloser { return socket{conn} }

type socket struct{ Conn }

func (s socket) Read(p []byte) (int, error)  { return Read(s.Conn, p) }
func (s socket) Write(p []byte) (int, error) { return Write(s.Conn, p) }

// Read is like the Read of a [net.Conn].
func Read(conn syscall.Conn, p []byte) (int, error) {
	t := &transfer{rest: p}
	raw, err := conn.SyscallConn()
	if err == nil && len(p) > 0 {
		err = raw.Read(t.read)
	}
	if err == nil && t.errno == 0 && len(p) > 0 && len(t.rest) == len(p) {
		return 0, io.EOF
	}
	return len(p) - len(t.rest), t.failure("read", err)
}

// Write is like the Write of a [net.Conn].
func Write(conn syscall.Conn, p []byte) (int, error) {
	t := &transfer{rest: p}
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Write(t.write)
	}
	return len(p) - len(t.rest), t.failure("write", err)
}

// A transfer is one Read or Write. Its methods return false to wait for the socket.
type transfer struct {
	rest  []byte
	errno syscall.Errno
}

func (t *transfer) read(fd uintptr) bool {
	t.call(syscall.SYS_READ, fd)
	return t.errno != syscall.EAGAIN
}

func (t *transfer) write(fd uintptr) bool {
	for t.errno = 0; t.errno == 0 && len(t.rest) > 0; {
		t.call(syscall.SYS_WRITE, fd)
	}
	return t.errno != syscall.EAGAIN
}

func (t *transfer) call(number, fd uintptr) {
	keepPreempting()
	for t.errno = syscall.EINTR; t.errno == syscall.EINTR; {
		var n uintptr
		n, _, t.errno = syscall.RawSyscall(number, fd, uintptr(unsafe.Pointer(&t.rest[0])), uintptr(len(t.rest)))
		if t.errno == 0 {
			t.rest = t.rest[n:]
		}
	}
}

// failure returns an error of the shape that package net's have, which net/http looks for.
func (t *transfer) failure(op string, waitErr error) error {
	if waitErr == nil && t.errno == 0 {
		return nil
	}
	if waitErr == nil {
		return &net.OpError{Op: op, Net: "socket", Err: os.NewSyscallError(op, t.errno)}
	}
	if failed, ok := errors.AsType[*net.OpError](waitErr); ok {
		failed.Op = op
	}
	return waitErr
}

// monitorInterval is half of the time for which the runtime lets a goroutine run.
const monitorInterval = 5 * time.Millisecond

var (
	began       = time.Now()
	monitorWoke atomic.Int64 // as a time since began
)

// keepPreempting makes an ordinary system call now and then. Once a process has been idle, only
// that wakes the runtime's monitor, without which one busy connection could starve all else.
func keepPreempting() {
	if now := time.Since(began); now-time.Duration(monitorWoke.Load()) > monitorInterval {
		monitorWoke.Store(int64(now))
		_, _, _ = syscall.Syscall(syscall.SYS_GETPID, 0, 0, 0)
	}
}
