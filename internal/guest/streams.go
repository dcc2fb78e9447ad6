package guest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/process"
)

// streams are a command's standard input, output and error: three pipes, or one terminal.
type streams struct {
	child                 [3]*os.File
	stdin, stdout, stderr *os.File // the agent's ends; a terminal has no stderr
}

func (s *streams) isTerminal() bool { return s.stdin == s.stdout }

// openStreams opens a terminal of the given size, or pipes if that is nil. The result must
// be closed even after an error.
func openStreams(terminal *process.Size) (*streams, error) {
	if terminal != nil {
		return openTerminal(*terminal)
	}
	var s streams
	var errs [3]error
	s.child[0], s.stdin, errs[0] = os.Pipe()
	s.stdout, s.child[1], errs[1] = os.Pipe()
	s.stderr, s.child[2], errs[2] = os.Pipe()
	return &s, errors.Join(errs[:]...)
}

// openTerminal runs inside the workload's namespaces, which have their own terminals.
func openTerminal(size process.Size) (*streams, error) {
	master, err := os.OpenFile("/dev/pts/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	s := &streams{stdin: master, stdout: master}
	return s, withFD(master, func(fd int) error {
		if err := unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0); err != nil {
			return err
		}
		// Unlike a path, this leaves the workload nothing to swap.
		peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
		if errno != 0 {
			return fmt.Errorf("open terminal: %w", errno)
		}
		terminal := os.NewFile(peer, "terminal")
		s.child = [3]*os.File{terminal, terminal, terminal}
		return s.setSize(process.Size{Rows: cmp.Or(size.Rows, 24), Cols: cmp.Or(size.Cols, 80)})
	})
}

// withFD calls f with a file's descriptor. File.Fd would turn off its deadlines.
func withFD(file *os.File, f func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var result error
	err = raw.Control(func(fd uintptr) { result = f(int(fd)) })
	return errors.Join(err, result)
}

func (s *streams) closeChild() {
	for _, f := range s.child {
		_ = f.Close()
	}
}

func (s *streams) close() {
	if s == nil {
		return
	}
	s.closeChild()
	for _, f := range []*os.File{s.stdin, s.stdout, s.stderr} {
		_ = f.Close()
	}
}

// discard is close for a command that may have left other processes running. It reads and
// drops their output, so that they do not die of SIGPIPE.
func (s *streams) discard() {
	_ = s.stdin.Close() // which hangs up a terminal
	if s.isTerminal() {
		return
	}
	for _, f := range []*os.File{s.stdout, s.stderr} {
		go func() {
			_ = f.SetReadDeadline(time.Time{})
			_, _ = io.Copy(io.Discard, f)
			_ = f.Close()
		}()
	}
}

// copyOutput relays the output in the background. Call drain once the command has exited.
// It returns when all that the command wrote has been passed on.
func (s *streams) copyOutput(stdout, stderr io.Writer) (drain func()) {
	var copies sync.WaitGroup
	copies.Go(func() { copyUntilDeadline(stdout, s.stdout) })
	if !s.isTerminal() {
		copies.Go(func() { copyUntilDeadline(stderr, s.stderr) })
	}
	return func() {
		_ = s.stdout.SetReadDeadline(time.Now())
		_ = s.stderr.SetReadDeadline(time.Now())
		copies.Wait()
	}
}

func (s *streams) endInput() {
	if s.isTerminal() {
		const endOfFile = 4 // Ctrl-D
		_, _ = s.stdin.Write([]byte{endOfFile})
	} else {
		_ = s.stdin.Close()
	}
}

func (s *streams) setSize(size process.Size) error {
	return withFD(s.stdin, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Cols})
	})
}

func (s *streams) resize(ctx context.Context, sizes <-chan process.Size) {
	for {
		select {
		case size := <-sizes:
			_ = s.setSize(size)
		case <-ctx.Done():
			return
		}
	}
}

// copyUntilDeadline copies until the end of output, which a background process can delay
// for ever. At the file's read deadline, it copies what is already there and stops.
func copyUntilDeadline(to io.Writer, from *os.File) {
	const maxPipeSize = 1 << 20
	if _, err := io.Copy(to, from); !errors.Is(err, os.ErrDeadlineExceeded) {
		return
	}
	_ = withFD(from, func(fd int) error {
		buf := make([]byte, 32<<10)
		for left := maxPipeSize; left > 0; {
			n, err := syscall.Read(fd, buf)
			if n <= 0 {
				return err
			}
			if _, err := to.Write(buf[:n]); err != nil {
				return err
			}
			left -= n
		}
		return nil
	})
}
