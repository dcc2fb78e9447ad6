package supervisor

import (
	"context"
	"io"
	"sync"
)

// An input is the sandbox's standard input, which passes from each main command to the
// next. A read of it cannot be interrupted, so one goroutine does them all.
type input struct {
	start  func()
	chunks chan []byte
}

func newInput(r io.Reader) *input {
	in := &input{chunks: make(chan []byte)}
	in.start = sync.OnceFunc(func() { go in.fill(r) })
	return in
}

func (in *input) fill(r io.Reader) {
	defer close(in.chunks)
	for {
		chunk := make([]byte, 32<<10)
		n, err := r.Read(chunk)
		if n > 0 {
			in.chunks <- chunk[:n]
		}
		if err != nil {
			return
		}
	}
}

// until returns a reader that takes nothing more once ctx has ended.
func (in *input) until(ctx context.Context) io.Reader {
	in.start()
	return &inputReader{chunks: in.chunks, done: ctx.Done()}
}

type inputReader struct {
	chunks <-chan []byte
	done   <-chan struct{}
	rest   []byte
}

func (r *inputReader) Read(p []byte) (int, error) {
	if len(r.rest) == 0 {
		select {
		case r.rest = <-r.chunks:
		case <-r.done:
		}
	}
	if len(r.rest) == 0 {
		return 0, io.EOF
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}
