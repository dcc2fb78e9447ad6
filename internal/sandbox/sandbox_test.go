package sandbox

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

func TestOnlyReleaseLetsTheCommandStart(t *testing.T) {
	box := &Sandbox{dir: Dir(t.TempDir())}
	if err := box.Release(t.Context()); err != nil {
		t.Errorf("releasing a sandbox that has ended gives %v", err)
	}

	listener, err := net.Listen("unix", box.dir.controlPath())
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	var released atomic.Bool
	supervisor := wire.Mux{}
	control.Release.Handle(supervisor, func(context.Context, wire.None) (wire.None, error) {
		released.Store(true)
		return wire.None{}, nil
	})
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go supervisor.Serve(t.Context(), conn)
		}
	}()

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := box.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) || released.Load() {
		t.Errorf("after Wait, which gives %v, the command is released: %t", err, released.Load())
	}
	if err := box.Release(t.Context()); err != nil || !released.Load() {
		t.Errorf("after Release, which gives %v, the command is released: %t", err, released.Load())
	}
}
