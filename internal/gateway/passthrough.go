package gateway

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// passThrough joins the workload to an upstream that is not intercepted.
//
// Nobody knows who will speak first, so both directions start at once and no
// timer is involved. The client's first bytes then decide: TLS goes on if it names
// the target, HTTP is taken over by the HTTP server, and all else just goes on.
func (s *session) passThrough(ctx context.Context, up *upstream) {
	defer up.Close()
	defer context.AfterFunc(ctx, func() { reset(up.socket) })()
	down := s.startDownload(up)

	// A message of some other protocol may look like the start of a request line,
	// and wait for an answer. Forwarding it is safe: a web server acts only on a whole line.
	forwarded := 0
	proto, err := sniff(s.client, func() error {
		if forwarded == len(s.client.ahead) {
			return nil
		}
		n, err := up.Write(s.client.ahead[forwarded:])
		forwarded += n
		return err
	})
	if errors.Is(err, io.EOF) {
		err = nil
	}
	if proto == protoTLS {
		err = s.checkHello(ctx)
	}

	switch {
	case err != nil:
		untouched := down.cancel()
		reset(up.socket)
		if untouched && proto == protoTLS {
			s.reject(ctx, err)
		} else {
			reset(s.socket)
		}
	case proto != protoHTTP:
		down.commit()
		if err := pump(up.socket, s.socket, s.client.ahead[forwarded:], up.spend); err != nil {
			// The upstream may have said why it stopped listening, and gets a
			// moment for that to arrive.
			_ = up.SetReadDeadline(time.Now().Add(time.Second))
			_ = up.socket.SetLinger(0)
		}
		<-down.done
	default:
		s.takeOverHTTP(ctx, down, forwarded > 0)
	}
}

// takeOverHTTP gives a connection that has turned out to be HTTP to the HTTP server.
func (s *session) takeOverHTTP(ctx context.Context, down *download, forwarded bool) {
	up := down.up
	untouched := down.cancel()
	switch {
	case !untouched:
		_ = s.deny(ctx, s.target, plan.DenyProtocol, "HTTP was sent after the server had spoken or hung up; send it on a new connection")
		reset(up.socket)
		reset(s.socket)
	case forwarded:
		reset(up.socket) // it has half a line
		s.serveHTTP(ctx, s.client, &httpSession{session: s})
	default:
		s.serveHTTP(ctx, s.client, &httpSession{session: s, idle: up})
	}
}

// checkHello returns a refusal unless the client's TLS hello is for the target.
func (s *session) checkHello(ctx context.Context) error {
	name, err := peekServerName(s.client)
	if err != nil {
		return s.deny(ctx, s.target, plan.DenyProtocol, "the TLS hello cannot be read, so its server name cannot be checked: %v", err)
	}
	if _, literal := s.target.Host.Addr(); name == "" {
		// Database clients often send no name. Web clients all do, and without one
		// a shared front end would pick the site by a Host that the gateway cannot see.
		if literal || s.target.Port != 443 {
			return nil
		}
		return s.deny(ctx, s.target, plan.DenyHostMismatch, "the TLS hello has no server name; send %s as the server name (SNI)", s.target.Host)
	}
	if !isSpellingOf(name, s.target.Host) {
		return s.deny(ctx, s.target, plan.DenyHostMismatch, "the TLS hello is for %.255q, but the connection is to %s; connect to that name itself", name, s.target.Host)
	}
	return nil
}

// A download copies from an upstream to the workload. It can be cancelled until
// the upstream has spoken.
type download struct {
	up      *upstream
	claimed atomic.Bool // by the first byte or by cancel, whichever came first
	decided chan struct{}
	done    chan struct{}
}

func (s *session) startDownload(up *upstream) *download {
	d := &download{up: up, decided: make(chan struct{}), done: make(chan struct{})}
	go func() {
		defer close(d.done)
		var err error
		if len(up.ahead) == 0 {
			err = up.peek()
		}
		if startsHTTP2(up.ahead) {
			<-d.decided // an HTTP/2 client does not wait for this, and may yet go to the HTTP server
		}
		if !d.claimed.CompareAndSwap(false, true) {
			return
		}
		if err == nil || errors.Is(err, io.EOF) {
			err = pump(s.socket, up.socket, up.ahead, up.counter.receive)
		}
		if err != nil {
			reset(s.socket)
			reset(up.socket)
		}
	}()
	return d
}

// commit says that the download will not be cancelled.
func (d *download) commit() { close(d.decided) }

// cancel stops the download, unless the workload has already got some of it. It reports
// whether it did, in which case the upstream is as it was.
func (d *download) cancel() bool {
	inTime := d.claimed.CompareAndSwap(false, true)
	close(d.decided)
	if inTime {
		_ = d.up.SetReadDeadline(pastDeadline)
		<-d.done
		_ = d.up.SetReadDeadline(time.Time{})
	}
	return inTime
}
