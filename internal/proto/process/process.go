// Package process carries a running command's input, output and exit over a
// [wire.Stream]. The side that asked for the command calls [Attach], and the
// side that runs it calls [Serve].
package process

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// IO is a command's input and output. Any field may be nil.
type IO struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Resize delivers the terminal's size whenever it changes.
	Resize <-chan Size
}

// Size is the size of a terminal.
type Size struct {
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// An Exit is how a command ended. If a signal ended it, Code is 128 plus Signal.
type Exit struct {
	Code   int `json:"code"`
	Signal int `json:"signal,omitempty"`
}

// Killed returns the Exit of a command that the given signal ended.
func Killed(signal int) Exit { return Exit{Code: 128 + signal, Signal: signal} }

func (e Exit) valid() bool {
	if e.Signal != 0 {
		return e.Signal > 0 && e.Signal <= lastSignal && e == Killed(e.Signal)
	}
	return e.Code >= 0 && e.Code <= 255
}

// Attach connects stdio to the command on s, and returns its exit after the last
// of its output. It closes s, which ends a command that is still running. A read
// of stdio.Stdin may outlast the call.
func Attach(ctx context.Context, s *wire.Stream, stdio IO) (Exit, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = s.Close() })

	inFlight := make(chan struct{}, chunksInFlight)
	go sendInput(ctx, s, stdio.Stdin, inFlight)
	go sendSizes(ctx, s, stdio.Resize)

	exit, err := receiveOutput(s, stdio, inFlight)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return exit, err
}

func receiveOutput(s *wire.Stream, stdio IO, inFlight <-chan struct{}) (Exit, error) {
	outputs := map[wire.Kind]io.Writer{wire.Stdout: stdio.Stdout, wire.Stderr: stdio.Stderr}
	for {
		kind, payload, err := s.ReadFrame()
		if errors.Is(err, io.EOF) {
			return Exit{}, errors.New("the connection closed before the command ended")
		} else if err != nil {
			return Exit{}, err
		}
		switch kind {
		case wire.Message:
			var exit Exit
			if err := json.Unmarshal(payload, &exit); err != nil || !exit.valid() {
				return Exit{}, errors.New("the command's exit status is malformed")
			}
			return exit, nil
		case wire.Stdin:
			select {
			case <-inFlight:
			default:
				return Exit{}, errors.New("the command took input that it was not sent")
			}
		case wire.Stdout, wire.Stderr:
			if w := outputs[kind]; w != nil {
				if _, err := w.Write(payload); err != nil {
					return Exit{}, err
				}
			}
		default:
			return Exit{}, fmt.Errorf("unexpected frame of kind %d", kind)
		}
	}
}

// Serve calls run with the other end of the IO that was given to Attach, and
// sends back its exit. The context ends if the peer goes away.
func Serve(ctx context.Context, s *wire.Stream, run func(context.Context, IO) (Exit, error)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stdin, input := io.Pipe()
	defer stdin.Close()
	resize := make(chan Size, 1)

	go func() {
		receiveInput(s, input, resize)
		cancel()
		_ = s.Close() // nobody reads the output now, so writes would block
	}()

	exit, err := run(ctx, IO{Stdin: stdin, Stdout: s.Writer(wire.Stdout), Stderr: s.Writer(wire.Stderr), Resize: resize})
	if err != nil {
		return err
	}
	return s.Send(exit)
}

const (
	firstRealTime = 34 // SIGRTMIN, as the C library counts
	lastSignal    = 64
)

// ParseSignal understands a signal's number, or its name in any case, with or
// without "SIG".
func ParseSignal(name string) (syscall.Signal, error) {
	short := strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(name)), "SIG")
	if sig := unix.SignalNum("SIG" + short); sig != 0 {
		return sig, nil
	}
	base := 0
	if offset, ok := strings.CutPrefix(short, "RTMIN+"); ok {
		base, short = firstRealTime, offset
	}
	if n, err := strconv.ParseUint(short, 10, 8); err == nil && base+int(n) > 0 && base+int(n) <= lastSignal {
		return syscall.Signal(base + int(n)), nil
	}
	return 0, fmt.Errorf("unknown signal %q; use a name such as SIGTERM", name)
}
