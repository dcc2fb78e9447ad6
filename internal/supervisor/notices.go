package supervisor

import (
	"context"
	"os"
	"sync"
)

// notices appends to the file that [sandbox.Sandbox.Notices] reads. Being a file,
// it waits for a reader that is away, even past the end of the sandbox.
type notices struct {
	path string

	mu    sync.Mutex
	size  int64
	grown chan struct{} // closed and replaced at each change of size
}

func newNotices(path string) *notices { return &notices{path: path, grown: make(chan struct{})} }

// add ignores errors, because the audit log has whatever matters.
func (n *notices) add(line string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f, err := os.OpenFile(n.path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return
	}
	defer f.Close()
	if written, err := f.WriteAt([]byte(line+"\n"), n.size); err == nil {
		n.size += int64(written)
		close(n.grown)
		n.grown = make(chan struct{})
	}
}

// await returns when the file is longer than size.
func (n *notices) await(ctx context.Context, size int64) error {
	for {
		n.mu.Lock()
		longer, grown := n.size > size, n.grown
		n.mu.Unlock()
		if longer {
			return nil
		}
		select {
		case <-grown:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
