package wire

import (
	"bufio"
	"io"
	"runtime"
	"sync"
	"time"
)

const (
	// closeTimeout is how long Close waits for a peer to take what was written before it.
	closeTimeout = time.Second
	// maxGathered is how many writes are sent together, two for each message. With no limit
	// the calls would all travel as one batch, and each side would be idle while the other worked.
	maxGathered = 8
)

// Coalesce returns conn with its writes gathered, so that many small calls in progress
// share few system calls. A write returns before it is sent, so this is no use to a
// process that may exit right after its last write.
func Coalesce(conn io.ReadWriteCloser) io.ReadWriteCloser {
	return &coalescer{ReadWriteCloser: conn, buffer: bufio.NewWriter(conn)}
}

type coalescer struct {
	io.ReadWriteCloser

	mu       sync.Mutex
	buffer   *bufio.Writer // keeps an error for the next write
	gathered int           // writes in the buffer
	flushing bool
}

func (c *coalescer) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.flushing {
		c.flushing = true
		go func() {
			runtime.Gosched() // whoever is ready to run may have more to write
			c.flush()
		}()
	}
	n, err := c.buffer.Write(p)
	c.gathered++
	if c.gathered == maxGathered {
		c.gathered = 0
		err = c.buffer.Flush()
	}
	return n, err
}

func (c *coalescer) flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.flushing, c.gathered = false, 0
	_ = c.buffer.Flush()
}

func (c *coalescer) Close() error {
	defer time.AfterFunc(closeTimeout, func() { _ = c.ReadWriteCloser.Close() }).Stop()
	c.flush()
	return c.ReadWriteCloser.Close()
}
