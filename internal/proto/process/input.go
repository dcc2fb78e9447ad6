package process

import (
	"context"
	"encoding/json"
	"io"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// Input is sent against credit, which comes back as an empty Stdin frame for each
// chunk that the command has taken. The serving side can therefore always read on,
// and notices a resize or a hang-up even if the command reads nothing.
const (
	chunkSize      = 32 << 10
	chunksInFlight = 8
)

// sendInput takes a place in unpaid for each chunk of stdin that it sends.
func sendInput(ctx context.Context, s *wire.Stream, stdin io.Reader, unpaid chan<- struct{}) {
	for chunk := make([]byte, chunkSize); stdin != nil; {
		n, readErr := stdin.Read(chunk)
		if n > 0 {
			select {
			case unpaid <- struct{}{}:
			case <-ctx.Done():
				return
			}
			if s.WriteFrame(wire.Stdin, chunk[:n]) != nil {
				return
			}
		}
		if readErr != nil {
			break // to the command, a failed read is the end of input
		}
	}
	_ = s.WriteFrame(wire.Stdin, nil)
}

func sendSizes(ctx context.Context, s *wire.Stream, sizes <-chan Size) {
	for {
		select {
		case size, ok := <-sizes:
			if !ok || s.Send(size) != nil {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

// receiveInput returns when the stream ends.
func receiveInput(s *wire.Stream, stdin io.WriteCloser, resize chan Size) {
	chunks := make(chan []byte, chunksInFlight+1) // and the end
	defer close(chunks)
	go func() {
		defer stdin.Close()
		for chunk := range chunks {
			if len(chunk) == 0 {
				_ = stdin.Close()
				continue
			}
			_, _ = stdin.Write(chunk) // a command need not read its input
			_ = s.WriteFrame(wire.Stdin, nil)
		}
	}()

	for {
		kind, payload, err := s.ReadFrame()
		var size Size
		switch {
		case err != nil:
			return
		case kind == wire.Stdin:
			chunks <- append([]byte{}, payload...)
		case kind == wire.Message && json.Unmarshal(payload, &size) == nil:
			select {
			case <-resize: // only the latest size matters
			default:
			}
			resize <- size
		}
	}
}
