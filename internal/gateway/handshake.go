package gateway

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// handshakeTimeout is how long an upstream's connection waits for the workload's to be
// completed. One that comes later is dialled again.
const handshakeTimeout = 10 * time.Second

// handshakes keeps the workload's connect waiting while the upstream is dialled, so that it
// fails if that does. The listener sees a SYN only once it has been sent again on raw.
type handshakes struct {
	raw *net.IPConn

	mu   sync.Mutex
	held map[flow]*handshake // until the connection ends, since a SYN may be repeated late
}

type handshake struct {
	syn
	// accepted is nil while the upstream is being dialled. Both fields are guarded by mu.
	accepted chan socket
	over     bool
}

// serveSYNs runs until the raw socket is closed.
func (g *gateway) serveSYNs(ctx context.Context) error {
	buf := make([]byte, 128) // the longest headers
	for {
		n, err := g.handshakes.raw.Read(buf)
		if errors.Is(err, net.ErrClosed) {
			return err
		}
		s, ok := parseSYN(buf[:max(n, 0)])
		if !ok || g.handshakes.isRepeat(s) {
			continue
		}
		target := g.target(s.to)
		verdict := g.plan.Egress.Connect(target.Host, target.Port)
		// Any other connection is accepted first, so that the client can be told of a denial.
		if s.to == nameServer || !verdict.Allow || verdict.Intercept && g.dialsLate(target) || !g.connections.TryAcquire(1) {
			g.handshakes.send(s.packet(), s.to)
			continue
		}
		h := g.handshakes.hold(s)
		go func() {
			defer g.connections.Release(1)
			defer g.handshakes.forget(h)
			g.serveTarget(ctx, target, true, func(dialErr error) socket {
				if failsConnect(target, dialErr) {
					g.handshakes.send(s.refusal(), s.from)
					return nil
				}
				return g.handshakes.complete(h)
			})
		}()
	}
}

// dialsLate reports whether an intercepted target is not even looked up until a request or a command is allowed.
// An SSH server holds each connection that does not log in against its address, which other tasks share.
func (g *gateway) dialsLate(target proto.Target) bool {
	c, _ := g.plan.CredentialFor(target.Host, target.Port)
	return isWebPort(target.Port) || c.Protocol == plan.ProtocolSSH
}

// failsConnect reports whether the workload's connect fails for an error of the gateway's
// dial. If not, it succeeds, and a web client is told the reason.
func failsConnect(target proto.Target, err error) bool {
	if _, denied := errors.AsType[proto.Refusal](err); denied || err == nil {
		return false
	}
	return errors.Is(err, syscall.ECONNREFUSED) || !isWebPort(target.Port)
}

func (hs *handshakes) send(packet []byte, to netip.AddrPort) {
	_, _ = hs.raw.WriteToIP(packet, &net.IPAddr{IP: to.Addr().AsSlice()}) // the client tries again
}

// isRepeat reports whether s is being dealt with, and passes it on if its first copy was.
func (hs *handshakes) isRepeat(s syn) bool {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	h := hs.held[s.flow]
	if h == nil || h.sequence != s.sequence {
		delete(hs.held, s.flow) // the client has given that one up
		return false
	}
	if h.accepted != nil {
		hs.send(s.packet(), s.to)
	}
	return true
}

func (hs *handshakes) hold(s syn) *handshake {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	h := &handshake{syn: s}
	hs.held[s.flow] = h
	return h
}

func (hs *handshakes) forget(h *handshake) {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if hs.held[h.flow] == h {
		delete(hs.held, h.flow)
	}
}

// complete lets a handshake go on, and returns its connection, or nil if the client has gone.
func (hs *handshakes) complete(h *handshake) socket {
	accepted := make(chan socket, 1)
	hs.mu.Lock()
	h.accepted = accepted
	hs.mu.Unlock()
	hs.send(h.packet(), h.to)

	timeout := time.AfterFunc(handshakeTimeout, func() {
		hs.mu.Lock()
		defer hs.mu.Unlock()
		h.end(nil)
	})
	defer timeout.Stop()
	return <-accepted
}

// deliver reports whether a handshake was waiting for the connection, and has taken it.
func (hs *handshakes) deliver(client socket) bool {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	h := hs.held[flow{from: addrPort(client.RemoteAddr()), to: addrPort(client.LocalAddr())}]
	return h != nil && h.end(client)
}

// end gives the result to a handshake that is waiting for one, and reports whether it was.
func (h *handshake) end(client socket) bool {
	if h.accepted == nil || h.over {
		return false
	}
	h.over = true
	h.accepted <- client
	return true
}
