package egress

import (
	"context"
	"errors"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
)

func (s *server) serveRoots(_ context.Context, _ wire.None, stream *wire.Stream) error {
	if s.rootsSent.Swap(true) {
		return errors.New("the roots were already sent") // and are too large to send at will
	}
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	w := stream.Writer(wire.Stdout)
	if _, err := w.Write(append(pemcert.System(), pemcert.Only(s.UpstreamCA)...)); err != nil {
		return err
	}
	return w.Close()
}
