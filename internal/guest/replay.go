package guest

import (
	"context"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// maxPieces bounds how often the kept output may switch between its two streams.
	maxPieces = 1024
	// pieceSize is how long a piece may grow by small writes.
	pieceSize = 4 << 10
	// maxLag is how long one reader may hold up another. It is usually the broken
	// connection that the other replaces.
	maxLag = 10 * time.Second
)

// A replay keeps the latest output of a process. Its readers miss nothing, since writes
// wait for them. With none, the oldest output is dropped.
type replay struct {
	mu         sync.Mutex
	pieces     []piece
	start, end int64 // the offsets between which output is kept
	closed     bool
	readers    map[*reader]bool
	changed    chan struct{} // closed and replaced on any change
}

type piece struct {
	stderr bool
	data   []byte
}

// A reader is a place in a replay.
type reader struct{ at int64 }

func newReplay() *replay {
	return &replay{readers: map[*reader]bool{}, changed: make(chan struct{})}
}

func (r *replay) announce() {
	close(r.changed)
	r.changed = make(chan struct{})
}

// await releases the lock until there is a change or done is closed.
func (r *replay) await(done <-chan struct{}) {
	changed := r.changed
	r.mu.Unlock()
	defer r.mu.Lock()
	select {
	case <-changed:
	case <-done:
	}
}

type replayWriter struct {
	*replay
	stderr bool
}

func (w replayWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if last := len(w.pieces) - 1; last >= 0 && w.pieces[last].stderr == w.stderr && len(w.pieces[last].data) < pieceSize {
		w.pieces[last].data = append(w.pieces[last].data, p...)
	} else {
		w.pieces = append(w.pieces, piece{w.stderr, slices.Clone(p)})
	}
	w.end += int64(len(p))
	w.announce()
	w.trim()
	return len(p), nil
}

// trim drops the output that is more than is kept, once it has been read.
func (r *replay) trim() {
	var heldUp time.Time
	for len(r.pieces) > 0 {
		next := r.start + int64(len(r.pieces[0].data))
		if r.end-next < interact.MaxReplay && len(r.pieces) <= maxPieces {
			return
		}
		var behind []*reader
		for reader := range r.readers {
			if reader.at < next {
				behind = append(behind, reader)
			}
		}
		switch {
		case len(behind) == 0:
			r.pieces, r.start, heldUp = slices.Delete(r.pieces, 0, 1), next, time.Time{}
		case len(behind) == len(r.readers):
			r.await(nil)
		case heldUp.IsZero():
			heldUp = time.Now()
		case time.Since(heldUp) < maxLag:
			ctx, cancel := context.WithDeadline(context.Background(), heldUp.Add(maxLag))
			r.await(ctx.Done())
			cancel()
		default:
			for _, reader := range behind {
				delete(r.readers, reader)
			}
		}
	}
}

// close marks the end of the output.
func (r *replay) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	r.announce()
}

func (r *replay) size() int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.end
}

// join returns a reader that is as near to an offset as can be. It must leave.
func (r *replay) join(from int64) *reader {
	r.mu.Lock()
	defer r.mu.Unlock()
	joined := &reader{min(max(from, r.start), r.end)}
	r.readers[joined] = true
	r.announce()
	return joined
}

func (r *replay) leave(reader *reader) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.readers, reader)
	r.announce()
}

// next waits for what follows a reader's place, and moves it on. It ends with io.EOF.
func (r *replay) next(ctx context.Context, reader *reader) (piece, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for ; ctx.Err() == nil; r.await(ctx.Done()) {
		if !r.readers[reader] {
			return piece{}, wire.Limit.Errorf("the output was not read for %s while another caller waited for it: attach again", maxLag)
		}
		skip := reader.at - r.start
		for _, p := range r.pieces {
			if size := int64(len(p.data)); skip >= size {
				skip -= size
				continue
			}
			p.data = p.data[skip:]
			reader.at += int64(len(p.data))
			r.announce()
			return p, nil
		}
		if r.closed {
			return piece{}, io.EOF
		}
	}
	return piece{}, ctx.Err()
}

// copyTo writes all that follows a reader's place.
func (r *replay) copyTo(ctx context.Context, reader *reader, stdio process.IO) error {
	for {
		p, err := r.next(ctx, reader)
		switch {
		case err == io.EOF: //nolint:errorlint // never wrapped
			return nil
		case err == nil && p.stderr:
			_, err = stdio.Stderr.Write(p.data)
		case err == nil:
			_, err = stdio.Stdout.Write(p.data)
		}
		if err != nil {
			return err
		}
	}
}
