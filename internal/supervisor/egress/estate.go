package egress

import (
	"context"
	"errors"
	"io"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// An GatewayState carries a gateway's legacy, which is its CA and the addresses that it has
// given to names, from a sandbox to its clones. The legacy has the CA's key.
type GatewayState struct {
	inherited []byte
	wanted    chan func(*wire.Stream)
}

// NewGatewayState returns an estate for one call of [Serve], whose gateway starts with the
// given legacy unless that is empty.
func NewGatewayState(inherited []byte) *GatewayState {
	return &GatewayState{inherited: inherited, wanted: make(chan func(*wire.Stream))}
}

// Legacy asks the gateway for its own.
func (e *GatewayState) Save(ctx context.Context) (legacy []byte, err error) {
	done := make(chan struct{})
	read := func(s *wire.Stream) {
		defer close(done)
		defer context.AfterFunc(ctx, func() { _ = s.Close() })()
		if err = s.Send(wire.None{}); err == nil {
			legacy, err = io.ReadAll(io.LimitReader(s.Reader(wire.Stdout), gateway.MaxStateSize))
		}
	}
	select {
	case e.wanted <- read:
		<-done
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if len(legacy) == gateway.MaxStateSize {
		return nil, errors.New("the gateway sent too much")
	}
	return legacy, err
}

func (e *GatewayState) handle(mux wire.Mux) {
	gateway.OpLoadState.HandleStream(mux, func(_ context.Context, _ wire.None, s *wire.Stream) error {
		if err := s.Send(wire.None{}); err != nil {
			return err
		}
		w := s.Writer(wire.Stdout)
		_, err := w.Write(e.inherited)
		return errors.Join(err, w.Close())
	})
	gateway.OpSaveState.HandleStream(mux, func(ctx context.Context, _ wire.None, s *wire.Stream) error {
		select {
		case read := <-e.wanted:
			read(s)
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}
