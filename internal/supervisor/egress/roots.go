package egress

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
)

func (s *server) serveRoots(_ context.Context, _ wire.None, stream *wire.Stream) error {
	if s.rootsSent.Swap(true) {
		return wire.Conflict.Errorf("the roots were already sent") // they are large, so a gateway gets them once
	}
	return sendBytes(stream, append(pemcert.System(), pemcert.Only(s.UpstreamCA)...))
}

// sendBytes sends an empty response, and then data in Stdout frames.
func sendBytes(stream *wire.Stream, data []byte) error {
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	w := stream.Writer(wire.Stdout)
	if _, err := w.Write(data); err != nil {
		return err
	}
	return w.Close()
}
