package gateway

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"time"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// dialTimeout covers connecting, and a proxy's answer.
	dialTimeout = 30 * time.Second
	// attemptDelay is how long one address is tried alone (RFC 8305, section 5).
	attemptDelay = 250 * time.Millisecond
	// maxProxyReply bounds a proxy's answer to CONNECT.
	maxProxyReply = 16 << 10
)

// An upstream is a connection to a target. Its writes count against the budget.
type upstream struct {
	*peeker
	socket  socket
	counter *byteCounter
	budget  chargeBytes
	route   proto.Route
}

// spend charges n bytes to the budget, and counts them as sent if it has room for them.
func (u *upstream) spend(n int) error {
	if err := u.budget(n); err != nil {
		return err
	}
	u.counter.sent.Add(int64(n))
	return nil
}

func (u *upstream) Write(p []byte) (int, error) {
	if err := u.spend(len(p)); err != nil {
		return 0, err
	}
	return u.peeker.Write(p)
}

func (u *upstream) Read(p []byte) (int, error) {
	n, err := u.peeker.Read(p)
	u.counter.received.Add(int64(n))
	return n, err
}

func (u *upstream) Close() error {
	defer u.counter.end("")
	return u.peeker.Close()
}

// dial connects to a target if the supervisor agrees.
func (g *gateway) dial(ctx context.Context, target proto.Target) (*upstream, error) {
	spend := func(n int) error { return g.spend(ctx, target, n) }
	if g.plan.Egress.Connect(target.Host, target.Port).Allow {
		if err := spend(0); err != nil {
			return nil, err
		}
	}
	if err := g.dials.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer g.dials.Release(1)
	// The call is not cancelled if the workload hangs up, since every route must be reported as closed.
	route, permit, err := proto.OpDial.Open(context.WithoutCancel(ctx), g.supervisor, target)
	if err != nil {
		return nil, err
	}
	defer permit.Close()
	if route.Refusal != "" {
		return nil, route.Refusal
	}

	counter := g.startCounter(ctx, target)
	dialCtx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := dialFirst(dialCtx, route.Addrs)
	if err != nil {
		counter.end(err.Error())
		return nil, err
	}
	up := &upstream{peeker: &peeker{Conn: rawSocket{conn}}, socket: conn, counter: counter, budget: spend, route: route}
	if route.Proxy != nil {
		if err := tunnel(dialCtx, route.Proxy, up.peeker, target); err != nil {
			_ = conn.Close()
			counter.end("the operator's proxy opened no tunnel")
			return nil, fmt.Errorf("the operator's proxy: %w", err)
		}
	}
	return up, nil
}

// A dialResult is what [gateway.dial] returned.
type dialResult struct {
	up  *upstream
	err error
}

// dial is like [gateway.dial], but first uses the session's early dial.
func (s *session) dial(ctx context.Context, target proto.Target) (*upstream, error) {
	early := s.early.Swap(nil)
	switch {
	case early == nil:
	case early.err != nil || isEstablished(early.up.socket):
		return early.up, early.err
	default: // the upstream has tired of waiting
		_ = early.up.Close()
	}
	return s.gateway.dial(ctx, target)
}

// dropEarly closes the connection of an early dial that was never used.
func (s *session) dropEarly() {
	if early := s.early.Swap(nil); early != nil && early.err == nil {
		_ = early.up.Close()
	}
}

// spend counts bytes against the task's budget. After one denial, every later call is denied.
func (g *gateway) spend(ctx context.Context, target proto.Target, n int) error {
	total := g.sent.Add(int64(n))
	if refusal := g.checkBytesBudget(total); refusal != "" {
		return g.deny(ctx, target, plan.DenyBytesBudget, "%s", refusal)
	}
	return nil
}

// checkBytesBudget takes the number of bytes that the task has sent in all. It returns a
// refusal if that is over the budget, and otherwise "".
func (g *gateway) checkBytesBudget(sent int64) proto.Refusal {
	if budget := g.plan.Egress.Budget.BytesSent; plan.Size(sent) > budget {
		return proto.Refusal(fmt.Sprintf("the task has sent its budget of %s; raise max_bytes_sent in the egress block", budget))
	}
	return ""
}

// dialFirst returns the first connection to be made. Each address is tried when
// the one before has failed or has run for attemptDelay.
func dialFirst(ctx context.Context, addrs []netip.AddrPort) (socket, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	returned := make(chan struct{})
	defer close(returned)
	made, failed := make(chan socket), make(chan error, len(addrs))
	try := func(addr netip.AddrPort) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr.String())
		if err != nil {
			failed <- err
			return
		}
		select {
		case made <- conn.(*net.TCPConn):
		case <-returned:
			_ = conn.Close()
		}
	}

	errs := make([]error, 0, len(addrs))
	for next := 0; len(errs) < len(addrs); next++ {
		var slow <-chan time.Time
		if next < len(addrs) {
			go try(addrs[next])
			slow = time.After(attemptDelay)
		}
		select {
		case conn := <-made:
			return conn, nil
		case err := <-failed:
			errs = append(errs, err)
		case <-slow:
		}
	}
	return nil, fmt.Errorf("no address answered: %w", errors.Join(errs...))
}

// tunnel asks the proxy on conn for a tunnel to target. What the target has
// already said is left to be read.
func tunnel(ctx context.Context, p *proto.Proxy, conn *peeker, target proto.Target) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()

	req := &http.Request{Method: http.MethodConnect, URL: &url.URL{Host: target.String()}, Header: http.Header{"User-Agent": {"paddock"}}}
	if p.Authorization != "" {
		req.Header.Set("Proxy-Authorization", p.Authorization)
	}
	if err := req.Write(conn); err != nil {
		return err
	}
	const endOfHeader = "\r\n\r\n"
	for !bytes.Contains(conn.ahead, []byte(endOfHeader)) {
		if len(conn.ahead) > maxProxyReply {
			return fmt.Errorf("its answer is over the limit of %d bytes", maxProxyReply)
		}
		if err := conn.peek(); err != nil {
			return fmt.Errorf("no answer to CONNECT: %w", err)
		}
	}
	// The proxy's answer could repeat its password, so errors do not quote it.
	reply, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(conn.ahead)), req)
	if err != nil {
		return errors.New("its answer to CONNECT is not HTTP")
	}
	if reply.StatusCode/100 != 2 {
		return fmt.Errorf("it answered CONNECT with %d %s", reply.StatusCode, http.StatusText(reply.StatusCode))
	}
	_, conn.ahead, _ = bytes.Cut(conn.ahead, []byte(endOfHeader))
	return nil
}
