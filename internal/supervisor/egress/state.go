package egress

import (
	"context"
	"errors"
	"io"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A GatewayState carries a gateway's state from a sandbox to its clones. The state is the
// sandbox's CA, with its key, and the addresses that the gateway has given to names.
type GatewayState struct {
	initial  []byte
	requests chan func(*wire.Stream)
}

// NewGatewayState is for one gateway, which starts from a saved state
// unless that is empty.
func NewGatewayState(saved []byte) *GatewayState {
	return &GatewayState{initial: saved, requests: make(chan func(*wire.Stream))}
}

// Save asks the gateway for its current state.
func (g *GatewayState) Save(ctx context.Context) (state []byte, err error) {
	done := make(chan struct{})
	read := func(s *wire.Stream) {
		defer close(done)
		defer context.AfterFunc(ctx, func() { _ = s.Close() })()
		state, err = readState(s)
	}
	select {
	case g.requests <- read:
		<-done
		return state, err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func readState(s *wire.Stream) ([]byte, error) {
	if err := s.Send(wire.None{}); err != nil {
		return nil, err
	}
	state, err := io.ReadAll(io.LimitReader(s.Reader(wire.Stdout), gateway.MaxStateSize))
	if len(state) == gateway.MaxStateSize {
		return nil, errors.New("the gateway sent too much")
	}
	return state, err
}

func (g *GatewayState) handle(mux wire.Mux) {
	gateway.OpLoadState.HandleStream(mux, func(_ context.Context, _ wire.None, s *wire.Stream) error {
		return sendBytes(s, g.initial)
	})
	gateway.OpSaveState.HandleStream(mux, func(ctx context.Context, _ wire.None, s *wire.Stream) error {
		select {
		case read := <-g.requests:
			read(s)
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}
