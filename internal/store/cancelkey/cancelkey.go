// Package cancelkey stops what a PostgreSQL session has left running. A workload can keep the
// server from noticing that its client has gone. So each open session's key is stored, and
// whoever cleans up after a supervisor that died can use it too.
package cancelkey

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
	"github.com/paddock-sandbox/paddock/internal/sys/tunnel"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

const (
	version = 1
	// MaxSecret is the size of a key's secret in version 3.0 of the protocol.
	MaxSecret = 4
	// pause precedes each request, so that the session's connection is closed by then.
	pause = 200 * time.Millisecond
	// timeout bounds all of a key's requests.
	timeout = 5 * time.Second
)

// A Key cancels the statements of one session, and is of no other use.
type Key struct {
	Version    int    `json:"version"`
	Credential string `json:"credential"`
	// Backend is the server's process.
	Backend uint32 `json:"backend"`
	Secret  []byte `json:"secret"`
	// Server is the host and port that the workload connected to.
	Server string `json:"server"`
	// Addrs are the server's, or else the proxy's. Any of them may be the one that has the session.
	Addrs              []netip.AddrPort `json:"addrs"`
	Proxied            bool             `json:"proxied,omitempty"`
	ProxyAuthorization string           `json:"proxy_authorization,omitempty"`
	// Network is the path of the namespace to dial from, or "" for the caller's.
	Network string `json:"network,omitempty"`
}

// Store keeps the key in dir, until remove is called.
func (k Key) Store(dir string) (remove func(), err error) {
	k.Version = version
	path := filepath.Join(dir, rand.Text()+".json")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	return func() { _ = os.Remove(path) }, atomicfile.WriteJSON(path, k) // a key that stays cancels nothing
}

// CancelAll uses the keys that are stored in dir, and removes them.
func CancelAll(ctx context.Context, dir string) error {
	paths, err := fs.Glob(os.DirFS(dir), "*.json")
	if err != nil {
		return err
	}
	errs := concurrently(paths, func(name string) error {
		data, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil {
			return err
		}
		var k Key
		if err := versioned.Decode(data, version, &k); err != nil {
			return fmt.Errorf("read the key of a database session: %w", err)
		}
		return k.Cancel(ctx)
	})
	return errors.Join(append(errs, os.RemoveAll(dir))...)
}

// Cancel asks twice. A statement that was queued may start after the first request, but the
// server then fails to report the second, and ends the session.
func (k Key) Cancel(ctx context.Context) error {
	ctx, stop := context.WithTimeout(ctx, timeout)
	defer stop()
	for range 2 {
		time.Sleep(pause)
		errs := concurrently(k.Addrs, func(addr netip.AddrPort) error { return k.send(ctx, addr) })
		if !slices.Contains(errs, nil) {
			return fmt.Errorf("could not cancel what a session of credential %q may have left running at %s: %w", k.Credential, k.Server, errors.Join(errs...))
		}
	}
	return nil
}

func (k Key) send(ctx context.Context, addr netip.AddrPort) error {
	conn, err := k.dial(ctx, addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	deadline, _ := ctx.Deadline()
	_ = conn.SetDeadline(deadline)
	if k.Proxied {
		if _, err := tunnel.Open(conn, k.Server, k.ProxyAuthorization); err != nil {
			return err
		}
	}
	const cancelRequestCode = 80877102
	var request []byte
	for _, field := range []uint32{uint32(12 + len(k.Secret)), cancelRequestCode, k.Backend} {
		request = binary.BigEndian.AppendUint32(request, field)
	}
	_, err = conn.Write(append(request, k.Secret...))
	return err
}

func (k Key) dial(ctx context.Context, addr netip.AddrPort) (conn net.Conn, err error) {
	dial := func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "tcp", addr.String())
		return err
	}
	if k.Network == "" {
		err = dial()
		return conn, err
	}
	network, err := os.Open(k.Network)
	if err != nil {
		return nil, err
	}
	defer network.Close()
	err = thread.InNetwork(network, dial)
	return conn, err
}

// concurrently calls f for each item, and returns all the results.
func concurrently[T any](items []T, f func(T) error) []error {
	errs := make([]error, len(items))
	var all sync.WaitGroup
	for i, item := range items {
		all.Go(func() { errs[i] = f(item) })
	}
	all.Wait()
	return errs
}
