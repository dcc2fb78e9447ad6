package process

import (
	"context"
	"encoding/json"
	"io"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// Input has flow control: the serving side acknowledges each chunk that the command has
// taken with an empty Stdin frame. That side can therefore always read on,
// and notices a resize or a hang-up even if the command reads nothing.
const (
	chunkSize      = 32 << 10
	chunksInFlight = 8
)

// sendInput adds a value to inFlight for each chunk that it sends, and so waits while that is full.
func sendInput(ctx context.Context, s *wire.Stream, stdin io.Reader, inFlight chan<- struct{}) {
	for chunk := make([]byte, chunkSize); stdin != nil; {
		n, readErr := stdin.Read(chunk)
		if n > 0 {
			select {
			case inFlight <- struct{}{}:
			case <-ctx.Done():
				return
			}
			if err := s.WriteFrame(wire.Stdin, chunk[:n]); err != nil {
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
			if !ok {
				return
			}
			if err := s.Send(size); err != nil {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

// receiveInput returns when the stream ends.
func receiveInput(s *wire.Stream, stdin io.WriteCloser, resize chan Size) {
	chunks := make(chan []byte, chunksInFlight+1) // the last is for the end of input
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
		switch {
		case err != nil:
			return
		case kind == wire.Stdin:
			chunks <- append([]byte{}, payload...)
		case kind == wire.Message:
			var size Size
			if err := json.Unmarshal(payload, &size); err != nil {
				continue
			}
			select {
			case <-resize: // only the latest size matters
			default:
			}
			resize <- size
		}
	}
}
