package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A relay joins the workload to an upstream that is not intercepted. It carries the
// connection's own bytes, or those inside the TLS that the gateway terminates.
type relay struct {
	*session
	up *upstream
	// secure is the TLS on up, or nil.
	secure *tls.Conn
	// near and far are the workload's end and the upstream's.
	near, far *peeker
}

// carry serves an allowed connection, which may turn out to be of any protocol.
func (s *session) carry(ctx context.Context, up *upstream) {
	defer up.Close()
	defer context.AfterFunc(ctx, func() { reset(up.socket) })()
	r := &relay{session: s, up: up, near: s.client, far: up.peeker}
	r.run(ctx)
}

// run starts both directions at once, since nobody knows who will speak first, and so
// no timer is involved. The client's first bytes then decide: TLS is inspected or goes on
// if it names the target, HTTP is taken over by the HTTP server, and all else just goes on.
func (r *relay) run(ctx context.Context) {
	down, began := r.startDownload(ctx), time.Now()

	// A message of some other protocol may look like the start of a request line,
	// and wait for an answer. Forwarding it is safe: a web server acts only on a whole line.
	forwarded := 0
	proto, err := sniff(r.near, func() error {
		if forwarded == len(r.near.ahead) {
			return nil
		}
		n, err := r.writer().Write(r.near.ahead[forwarded:])
		forwarded += n
		return err
	})
	if r.secure != nil && len(r.near.ahead) == 0 && !down.claimed.Load() {
		r.reportHangUp(ctx, began)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	var hello *tls.ClientHelloInfo
	if proto == protoTLS {
		hello, err = r.checkHello(ctx, r.near)
	}

	switch {
	case err != nil:
		untouched := down.cancel()
		reset(r.up.socket)
		if untouched && proto == protoTLS && r.secure == nil {
			r.reject(ctx, err)
		} else {
			reset(r.socket)
		}
	case proto == protoHTTP, proto == protoTLS && r.secure == nil && r.inspects():
		r.takeOver(ctx, down, hello, forwarded > 0)
	default:
		down.commit(proto)
		r.upload(r.near.ahead[forwarded:])
		<-down.done
	}
}

// takeOver stops relaying a connection that has turned out to be HTTP, or TLS to inspect.
func (r *relay) takeOver(ctx context.Context, down *download, hello *tls.ClientHelloInfo, forwarded bool) {
	if untouched := down.cancel(); !untouched {
		_ = r.deny(ctx, r.target, plan.DenyProtocol, "HTTP or TLS was sent after the server had spoken or hung up; send it on a new connection")
		r.abort()
		return
	}
	up := r.up
	if forwarded || r.secure != nil && len(r.far.ahead) > 0 {
		reset(up.socket) // it has half a message, or we have
		up = nil
	}
	if hello != nil {
		r.inspectTLS(ctx, up, hello)
		return
	}
	r.serveHTTP(ctx, r.near, &httpSession{session: r.session, secure: r.secure != nil, idle: up, idleTLS: r.secure})
}

// writer returns where the workload's bytes go.
func (r *relay) writer() io.Writer {
	if r.secure != nil {
		return r.secure
	}
	return r.up
}

// upload sends the upstream the bytes first, and then all that the workload sends.
func (r *relay) upload(first []byte) {
	var err error
	if r.secure != nil {
		r.near.ahead = first
		err = copyAndClose(r.far, r.near)
	} else {
		err = pump(r.up.socket, r.socket, first, r.up.spend)
	}
	if err != nil {
		// The upstream may have said why it stopped listening, and gets a
		// moment for that to arrive.
		_ = r.up.SetReadDeadline(time.Now().Add(time.Second))
		_ = r.up.socket.SetLinger(0)
	}
}

// download sends the workload all that the upstream sends.
func (r *relay) download() error {
	if r.secure != nil {
		return copyAndClose(r.near, r.far)
	}
	return pump(r.socket, r.up.socket, r.far.ahead, r.up.counter.receive)
}

func (r *relay) abort() {
	reset(r.socket)
	reset(r.up.socket)
}

// checkHello returns the TLS hello that conn starts with, or a refusal unless it is for the target.
func (s *session) checkHello(ctx context.Context, conn *peeker) (*tls.ClientHelloInfo, error) {
	hello, err := peekHello(conn)
	if err != nil {
		return nil, s.deny(ctx, s.target, plan.DenyProtocol, "the TLS hello cannot be read, so its server name cannot be checked: %v", err)
	}
	if _, literal := s.target.Host.Addr(); hello.ServerName == "" {
		// Database clients often send no name. Web clients all do, and without one a shared
		// front end would pick the site by a Host that the gateway sees only if it inspects.
		if literal || s.target.Port != httpsPort || s.inspects() {
			return hello, nil
		}
		return nil, s.deny(ctx, s.target, plan.DenyHostMismatch, "the TLS hello has no server name; send %s as the server name (SNI)", s.target.Host)
	}
	if !isSpellingOf(hello.ServerName, s.target.Host) {
		return nil, s.deny(ctx, s.target, plan.DenyHostMismatch, "the TLS hello is for %.255q, but the connection is to %s; connect to that name itself", hello.ServerName, s.target.Host)
	}
	return hello, nil
}

// A download copies from an upstream to the workload. It can be cancelled until
// the upstream has spoken.
type download struct {
	far     *peeker
	claimed atomic.Bool   // by the first byte or by cancel, whichever came first
	decided chan protocol // gets the client's, or is closed by cancel
	done    chan struct{}
}

func (r *relay) startDownload(ctx context.Context) *download {
	d := &download{far: r.far, decided: make(chan protocol, 1), done: make(chan struct{})}
	go func() {
		defer close(d.done)
		var err error
		if len(r.far.ahead) == 0 {
			err = r.far.peek()
		}
		if startsHTTP2(r.far.ahead) {
			<-d.decided // an HTTP/2 client does not wait for this, and may yet go to the HTTP server
		}
		if len(r.far.ahead) == 0 && r.mayRefuseCertificate() {
			select { // a client that turns out to speak HTTP can be told why
			case <-d.decided:
			case <-time.After(sniffTimeout):
			}
		}
		if !d.claimed.CompareAndSwap(false, true) {
			return
		}
		// A lenient server may find a hello where the gateway saw none.
		if answersHello(r.far.ahead) && <-d.decided != protoTLS {
			err = r.deny(ctx, r.target, plan.DenyProtocol, "the server answered a TLS hello that the gateway could not read; send an ordinary one")
		}
		if err == nil || errors.Is(err, io.EOF) {
			err = r.download()
		}
		if err != nil {
			r.abort()
		}
	}()
	return d
}

// mayRefuseCertificate reports whether the upstream has asked for a client certificate. Under
// TLS 1.3 it objects to the answer only after the handshake, by ending the connection.
func (r *relay) mayRefuseCertificate() bool {
	return r.secure != nil && (r.presentsCertificate() || r.certificateAsked.Load())
}

// commit says what the client speaks, and that the download will not be cancelled.
func (d *download) commit(client protocol) { d.decided <- client }

// cancel stops the download, unless the workload has already got some of it. It reports
// whether it did, in which case the upstream is as it was.
func (d *download) cancel() bool {
	inTime := d.claimed.CompareAndSwap(false, true)
	close(d.decided)
	if inTime {
		_ = d.far.SetReadDeadline(pastDeadline)
		<-d.done
		_ = d.far.SetReadDeadline(time.Time{})
	}
	return inTime
}
