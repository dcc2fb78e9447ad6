package egress

import (
	"context"
	"errors"
	"io"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// An Estate carries a gateway's legacy, which is its CA and the addresses that it has
// given to names, from a sandbox to its clones. The legacy has the CA's key.
type Estate struct {
	inherited []byte
	wanted    chan func(*wire.Stream)
}

// NewEstate returns an estate for one call of [Serve], whose gateway starts with the
// given legacy unless that is empty.
func NewEstate(inherited []byte) *Estate {
	return &Estate{inherited: inherited, wanted: make(chan func(*wire.Stream))}
}

// Legacy asks the gateway for its own.
func (e *Estate) Legacy(ctx context.Context) (legacy []byte, err error) {
	done := make(chan struct{})
	read := func(s *wire.Stream) {
		defer close(done)
		defer context.AfterFunc(ctx, func() { _ = s.Close() })()
		if err = s.Send(wire.None{}); err == nil {
			legacy, err = io.ReadAll(io.LimitReader(s.Reader(wire.Stdout), gateway.MaxLegacy))
		}
	}
	select {
	case e.wanted <- read:
		<-done
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if len(legacy) == gateway.MaxLegacy {
		return nil, errors.New("the gateway sent too much")
	}
	return legacy, err
}

func (e *Estate) handle(mux wire.Mux) {
	gateway.OpInherit.HandleStream(mux, func(_ context.Context, _ wire.None, s *wire.Stream) error {
		if err := s.Send(wire.None{}); err != nil {
			return err
		}
		w := s.Writer(wire.Stdout)
		_, err := w.Write(e.inherited)
		return errors.Join(err, w.Close())
	})
	gateway.OpBequeath.HandleStream(mux, func(ctx context.Context, _ wire.None, s *wire.Stream) error {
		select {
		case read := <-e.wanted:
			read(s)
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}
