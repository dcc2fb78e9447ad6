package rawio

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxSplice bounds what a pipe holds for a slow reader.
const maxSplice = 256 << 10

// ErrMustCopy is the error of a [Splice] that leaves the next bytes to an ordinary read. Either
// there is no descriptor for a pipe, or they follow urgent data.
var ErrMustCopy = errors.New("the next bytes cannot be spliced")

// Splice waits until src has bytes, and sends some to dst without copying them. It first calls
// permit with their number, and they are dropped if that fails. It returns [io.EOF] at the end of src.
// While it waits for src it holds no pipe.
func Splice(dst, src syscall.Conn, permit func(n int) error) error {
	from, fromErr := src.SyscallConn()
	to, toErr := dst.SyscallConn()
	if err := errors.Join(fromErr, toErr); err != nil {
		return err
	}
	var s splice
	defer s.release()
	if err := from.Read(s.fill); err != nil {
		return err
	}
	if s.err != nil {
		return s.err
	}
	if err := permit(s.held); err != nil {
		return err
	}
	if err := to.Write(s.drain); err != nil {
		return err
	}
	return s.err
}

// A splice is one call of [Splice]. Fill and drain return false to wait for their socket.
type splice struct {
	pipe *pipe
	held int // bytes in the pipe
	err  error
}

func (s *splice) fill(socket uintptr) bool {
	s.pipe, s.err = takePipe()
	if s.err != nil {
		return true
	}
	s.held, s.err = move(s.pipe.in, socket, maxSplice)
	if s.held == 0 && (s.err == nil || errors.Is(s.err, syscall.EAGAIN)) {
		s.err = explainNoBytes(socket)
	}
	if errors.Is(s.err, syscall.EAGAIN) {
		s.release()
		return false
	}
	return true
}

// explainNoBytes says why a splice from a socket moved nothing. A splice stops at TCP's urgent
// data as if no more had come, or as if the stream ended there. A read goes past it.
func explainNoBytes(socket uintptr) error {
	var next byte
	n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, socket, uintptr(unsafe.Pointer(&next)), 1, unix.MSG_PEEK, 0, 0)
	switch {
	case errno != 0:
		return errno
	case n == 0:
		return io.EOF
	}
	return ErrMustCopy
}

func (s *splice) drain(socket uintptr) bool {
	for s.err = nil; s.err == nil && s.held > 0; {
		var n int
		n, s.err = move(socket, s.pipe.out, s.held)
		s.held -= n
	}
	return !errors.Is(s.err, syscall.EAGAIN)
}

// release gives up the pipe. One that has bytes left is closed, so that no other connection gets them.
func (s *splice) release() {
	switch {
	case s.pipe == nil:
	case s.held == 0:
		emptyPipes.Put(s.pipe)
	default:
		s.pipe.cleanup.Stop()
		s.pipe.close()
	}
	s.pipe = nil
}

func move(to, from uintptr, limit int) (int, error) {
	keepPreempting()
	for {
		n, _, errno := syscall.RawSyscall6(unix.SYS_SPLICE, from, 0, to, 0, uintptr(limit), unix.SPLICE_F_NONBLOCK)
		if errno == 0 {
			return int(n), nil
		}
		if errno != syscall.EINTR {
			return 0, errno
		}
	}
}

// A pipe is closed when the collector takes it from emptyPipes.
type pipe struct {
	pipeEnds
	cleanup runtime.Cleanup
}

type pipeEnds struct{ out, in uintptr }

func (p pipeEnds) close() { _, _ = unix.Close(int(p.out)), unix.Close(int(p.in)) }

var emptyPipes sync.Pool

func takePipe() (*pipe, error) {
	if p, ok := emptyPipes.Get().(*pipe); ok {
		return p, nil
	}
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrMustCopy, err)
	}
	p := &pipe{pipeEnds: pipeEnds{uintptr(fds[0]), uintptr(fds[1])}}
	// Its size counts pieces of up to a page, and packets are smaller. A pipe that stays small is only slower.
	_, _ = unix.FcntlInt(p.in, unix.F_SETPIPE_SZ, 4*maxSplice)
	p.cleanup = runtime.AddCleanup(p, pipeEnds.close, p.pipeEnds)
	return p, nil
}
