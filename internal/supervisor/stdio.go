package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// stdio is the sandbox's standard input, output and error. After a reset they pass to the
// next command, and the limit on output counts them all.
type stdio struct {
	stdout, stderr output
	limit          plan.Size
	written        atomic.Int64
	// commandOutput counts what the current command has written, here and before it moved.
	commandOutput atomic.Int64
	// ignoreErrors is for output that goes to a log collector, which is restarted if it dies.
	ignoreErrors bool
	activity     *activity

	// A read of standard input cannot be interrupted, so one goroutine does them all.
	startReading func()
	input        chan []byte

	mu      sync.Mutex
	size    process.Size      // of the terminal, if there is one
	resized chan process.Size // has the latest size until the command takes it
}

// An output is standard output or error.
type output struct {
	file   *os.File
	digest *record.Digest // nil unless the output is hashed
}

func newStdio(config sandbox.Config, files sandbox.Stdio, a *activity) *stdio {
	s := &stdio{
		stdout: output{file: files.Stdout},
		stderr: output{file: files.Stderr},
		limit:  config.PlanLeft().Limits.Output, ignoreErrors: config.Lifetime != sandbox.Attached, activity: a, input: make(chan []byte),
	}
	if config.Terminal != nil {
		s.size, s.resized = *config.Terminal, make(chan process.Size, 1)
	}
	if config.HashOutput {
		s.stdout.digest, s.stderr.digest = record.NewDigest(record.StdoutFile), record.NewDigest(record.StderrFile)
	}
	s.startReading = sync.OnceFunc(func() { go s.readInput(files.Stdin) })
	return s
}

// forCommand returns the streams for one command, which takes no more input once ctx ends.
// Every error of the two writers is an *ending.
func (s *stdio) forCommand(ctx context.Context) process.IO {
	s.startReading()
	return process.IO{
		Stdin:  &inputReader{chunks: s.input, done: ctx.Done()},
		Stdout: outputWriter{s, s.stdout}, Stderr: outputWriter{s, s.stderr}, Resize: s.resized,
	}
}

// terminal returns the size of the command's terminal, and whether it has one.
func (s *stdio) terminal() (process.Size, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.size, s.resized != nil
}

func (s *stdio) resize(size process.Size) {
	if s.resized == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-s.resized:
	default:
	}
	s.size = size
	s.resized <- size
}

// outputSize returns how much output has been passed on.
func (s *stdio) outputSize() int64 { return min(s.written.Load(), int64(s.limit)) }

// digests describes all of the output, if that is hashed. The last command must have ended.
func (s *stdio) digests() []summary.File {
	if s.stdout.digest == nil {
		return nil
	}
	return []summary.File{s.stdout.digest.File(), s.stderr.digest.File()}
}

func (s *stdio) readInput(stdin io.Reader) {
	defer close(s.input)
	for {
		chunk := make([]byte, 32<<10)
		n, err := stdin.Read(chunk)
		if n > 0 {
			s.input <- chunk[:n]
		}
		if err != nil {
			return
		}
	}
}

type inputReader struct {
	chunks <-chan []byte
	done   <-chan struct{}
	rest   []byte
}

func (r *inputReader) Read(p []byte) (int, error) {
	if len(r.rest) == 0 {
		select {
		case r.rest = <-r.chunks:
		case <-r.done:
		}
	}
	if len(r.rest) == 0 {
		return 0, io.EOF
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

type outputWriter struct {
	*stdio
	output
}

func (w outputWriter) Write(p []byte) (int, error) {
	w.activity.touch()
	w.commandOutput.Add(int64(len(p)))
	total := w.written.Add(int64(len(p)))
	excess := max(0, total-int64(w.limit))
	n, err := w.file.Write(p[:max(0, int64(len(p))-excess)])
	if w.digest != nil {
		_, _ = w.digest.Write(p[:n]) // cannot fail
	}
	switch {
	case excess > 0:
		return n, atLimit("output", record.OutputLimit, exitKilled, fmt.Sprintf("the command wrote more than its output limit of %s", w.limit))
	case err == nil || w.ignoreErrors:
		return len(p), nil
	case errors.Is(err, syscall.EPIPE):
		return n, &ending{outcome: record.Killed, exit: process.Killed(int(syscall.SIGPIPE)), message: "the reader of " + w.file.Name() + " has gone"}
	}
	return n, lost("%v", err)
}
