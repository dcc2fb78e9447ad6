package guest

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// maxChunks bounds how often the kept output may switch between its two streams.
	maxChunks = 1024
	// chunkSize is how long a chunk may grow by small writes.
	chunkSize = 4 << 10
	// maxLag is how long one reader may hold up another. The slow one is usually a
	// broken connection, and the other its replacement.
	maxLag = 10 * time.Second
)

// An outputBuffer keeps the latest output of a process. Its readers miss nothing, since
// writes wait for them. With no reader, the oldest output is dropped.
type outputBuffer struct {
	mu         sync.Mutex
	chunks     []chunk
	start, end int64 // the offsets between which output is kept
	closed     bool
	readers    map[*reader]bool
	changed    chan struct{} // closed and replaced on any change
}

type chunk struct {
	stderr bool
	data   []byte
}

// A reader is a position in an outputBuffer.
type reader struct{ at int64 }

func newOutputBuffer() *outputBuffer {
	return &outputBuffer{readers: map[*reader]bool{}, changed: make(chan struct{})}
}

func (b *outputBuffer) broadcast() {
	close(b.changed)
	b.changed = make(chan struct{})
}

// await releases the lock until there is a change or done is closed.
func (b *outputBuffer) await(done <-chan struct{}) {
	changed := b.changed
	b.mu.Unlock()
	defer b.mu.Lock()
	select {
	case <-changed:
	case <-done:
	}
}

type outputWriter struct {
	*outputBuffer
	stderr bool
}

func (w outputWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if last := len(w.chunks) - 1; last >= 0 && w.chunks[last].stderr == w.stderr && len(w.chunks[last].data) < chunkSize {
		w.chunks[last].data = append(w.chunks[last].data, p...)
	} else {
		w.chunks = append(w.chunks, chunk{w.stderr, slices.Clone(p)})
	}
	w.end += int64(len(p))
	w.broadcast()
	w.trim()
	return len(p), nil
}

// trim drops old output beyond the limits, and first waits for the readers to read it.
func (b *outputBuffer) trim() {
	var blockedSince time.Time
	for len(b.chunks) > 0 {
		next := b.start + int64(len(b.chunks[0].data))
		if b.end-next < interact.MaxReplay && len(b.chunks) <= maxChunks {
			return
		}
		var behind []*reader
		for reader := range b.readers {
			if reader.at < next {
				behind = append(behind, reader)
			}
		}
		switch {
		case len(behind) == 0:
			b.chunks = slices.Delete(b.chunks, 0, 1)
			b.start = next
			blockedSince = time.Time{}
		case len(behind) == len(b.readers):
			b.await(nil)
		case blockedSince.IsZero():
			blockedSince = time.Now()
		case time.Since(blockedSince) < maxLag:
			ctx, cancel := context.WithDeadline(context.Background(), blockedSince.Add(maxLag))
			b.await(ctx.Done())
			cancel()
		default:
			for _, reader := range behind {
				delete(b.readers, reader)
			}
		}
	}
}

// close marks the end of the output.
func (b *outputBuffer) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	b.broadcast()
}

func (b *outputBuffer) size() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.end
}

// addReader returns a reader at the nearest offset that is kept. The caller must remove it.
func (b *outputBuffer) addReader(from int64) *reader {
	b.mu.Lock()
	defer b.mu.Unlock()
	joined := &reader{min(max(from, b.start), b.end)}
	b.readers[joined] = true
	b.broadcast()
	return joined
}

func (b *outputBuffer) removeReader(reader *reader) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.readers, reader)
	b.broadcast()
}

// next waits for the output after a reader's position, and advances that. It ends with io.EOF.
func (b *outputBuffer) next(ctx context.Context, reader *reader) (chunk, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for ctx.Err() == nil {
		if !b.readers[reader] {
			return chunk{}, wire.Limit.Errorf("the output was not read for %s while another caller waited for it: attach again", maxLag)
		}
		skip := reader.at - b.start
		for _, p := range b.chunks {
			if size := int64(len(p.data)); skip >= size {
				skip -= size
				continue
			}
			p.data = p.data[skip:]
			reader.at += int64(len(p.data))
			b.broadcast()
			return p, nil
		}
		if b.closed {
			return chunk{}, io.EOF
		}
		b.await(ctx.Done())
	}
	return chunk{}, ctx.Err()
}

// copyTo writes all that follows a reader's position.
func (b *outputBuffer) copyTo(ctx context.Context, reader *reader, stdio process.IO) error {
	for {
		p, err := b.next(ctx, reader)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		w := stdio.Stdout
		if p.stderr {
			w = stdio.Stderr
		}
		if _, err := w.Write(p.data); err != nil {
			return err
		}
	}
}
