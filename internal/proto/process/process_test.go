package process

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// attach runs both sides of one command.
func attach(ctx context.Context, t *testing.T, stdio IO, run func(context.Context, IO) (Exit, error)) (Exit, error) {
	const op wire.Op[wire.None, wire.None] = "run"
	mux := wire.Mux{}
	op.HandleStream(mux, func(ctx context.Context, _ wire.None, s *wire.Stream) error {
		if err := s.Send(wire.None{}); err != nil {
			return err
		}
		return Serve(ctx, s, run)
	})
	near, far := net.Pipe()
	go mux.Serve(t.Context(), far)
	_, stream, err := op.Open(ctx, wire.NewClient(near), wire.None{})
	if err != nil {
		t.Fatal(err)
	}
	return Attach(ctx, stream, stdio)
}

func TestEverythingCrosses(t *testing.T) {
	var stdout, stderr strings.Builder
	resize := make(chan Size, 1)
	resize <- Size{Rows: 24, Cols: 80}
	exit, err := attach(t.Context(), t, IO{strings.NewReader("input"), &stdout, &stderr, resize}, func(_ context.Context, stdio IO) (Exit, error) {
		_, err := io.Copy(stdio.Stdout, stdio.Stdin)
		fmt.Fprint(stdio.Stderr, <-stdio.Resize)
		return Killed(15), err
	})
	if err != nil || exit != (Exit{143, 15}) || stdout.String() != "input" || stderr.String() != "{24 80}" {
		t.Errorf("got %v, %v, %q and %q", exit, err, &stdout, &stderr)
	}
}

func TestLeavingEndsTheCommand(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan struct{})
	unread := strings.NewReader(strings.Repeat("x", 4<<20))
	_, err := attach(ctx, t, IO{Stdin: unread}, func(ctx context.Context, stdio IO) (Exit, error) {
		defer close(ended)
		_, _ = stdio.Stdin.Read(make([]byte, 1)) // and the rest backs up
		cancel()
		<-ctx.Done()
		return Exit{}, nil
	})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	<-ended
}

func TestImpossibleExitsAreRefused(t *testing.T) {
	for _, lie := range []Exit{{Code: 256}, {Code: -1}, {Code: 0, Signal: 9}, Killed(65), Killed(-128)} {
		if got, err := attach(t.Context(), t, IO{}, func(context.Context, IO) (Exit, error) { return lie, nil }); err == nil {
			t.Errorf("%+v was accepted as %+v", lie, got)
		}
	}
}

func TestParseSignal(t *testing.T) {
	for name, want := range map[string]syscall.Signal{
		"SIGTERM": 15, "sighup": 1, "Usr1": 10, "9": 9, "SIGRTMIN+3": 37,
		"": 0, "0": 0, "65": 0, "-9": 0, "SIGNOPE": 0, "RTMIN+31": 0,
	} {
		if got, err := ParseSignal(name); got != want || (err != nil) != (want == 0) {
			t.Errorf("ParseSignal(%q) = %d, %v; want %d", name, got, err, want)
		}
	}
}
