// Package gateway is the only peer of a sandbox's network. It answers the
// workload's DNS queries, accepts all its TCP connections, and carries those that
// the plan allows.
//
// It parses hostile bytes, so it runs unprivileged and holds little: its
// supervisor (package egress) decides again on every connection and HTTP
// request, resolves names, hands out secrets and writes the record.
//
// An allowed connection is accepted once its upstream has (handshake.go).
// A connection is brokered, if its target has a credential for another protocol than HTTP (broker.go).
// Any other takes one of three paths. It is intercepted, if its target takes only
// HTTP, or rejected (intercept.go). Otherwise it is relayed (relay.go), and its TLS is
// inspected unless the plan exempts it (tls.go). On each path,
// HTTP that the gateway can read
// goes to one server (server.go), which judges every request (http.go).
package gateway

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"

	"golang.org/x/sync/semaphore"

	"github.com/paddock-sandbox/paddock/internal/gateway/postgres"
	"github.com/paddock-sandbox/paddock/internal/gateway/registry"
	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/subnet"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxConnections is how many connections the workload may have open.
	maxConnections = 512
	// maxRequests is how many HTTP requests may be in progress.
	maxRequests = 512
	// maxCalls bounds dials, and reports, in progress. With maxRequests it keeps
	// the gateway below the number of streams that package wire tolerates.
	maxCalls = 128
	// acceptPause is the wait after a failed accept.
	acceptPause = 20 * time.Millisecond
)

var nameServer = netip.AddrPortFrom(subnet.Gateway, 53)

type gateway struct {
	supervisor      *wire.Client
	streams         requestStreams
	plan            plan.Plan
	ca              *authority
	roots           func() (*x509.CertPool, error)
	names           nameTable
	secrets         secretSet
	ownersSecrets   secretSet // apart, so that they cannot crowd out the credentials'
	responses       modelResponses
	registries      *registry.Set
	bodyMemory      *semaphore.Weighted // bytes of requests' bodies
	modelBodyMemory *semaphore.Weighted // the same for large or compressed requests to models
	httpConns       *connListener
	handshakes      handshakes
	traffic         *traffic
	targets         *targetTable
	sessions        sessionTable
	memory          reservations
	databases       postgres.Sessions
	sent            atomic.Int64 // bytes, to all upstreams

	connections, requests, dials, reports, lookups, asks *semaphore.Weighted
}

// Serve runs a gateway until ctx or the connection to the supervisor ends, which
// is not an error. It closes its arguments.
//
// The local address of each connection from tcp must be the address that the
// workload dialled. Queries to the sandbox's name server arrive on dns. Syns is the raw
// socket of [handshakes], or nil if tcp accepts connections by itself.
func Serve(ctx context.Context, supervisor io.ReadWriteCloser, tcp net.Listener, dns net.PacketConn, syns *net.IPConn) error {
	defer tcp.Close()
	defer dns.Close()
	client := wire.NewClient(wire.Coalesce(supervisor))
	defer client.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	ca, hosts, err := loadState(ctx, client)
	if err != nil {
		return fmt.Errorf("create the sandbox's CA: %w", err)
	}
	rules, err := proto.OpHello.Call(ctx, client, proto.Hello{CA: ca.cert.Raw})
	if err != nil {
		return fmt.Errorf("get rules from the supervisor: %w", err)
	}
	g := &gateway{
		supervisor:      client,
		streams:         requestStreams{supervisor: client},
		plan:            plan.Plan{Egress: rules.Egress, Credentials: rules.Credentials},
		ca:              ca,
		registries:      registry.New(rules.Egress),
		bodyMemory:      semaphore.NewWeighted(maxHeld),
		modelBodyMemory: semaphore.NewWeighted(maxHeldForModels),
		httpConns:       newConnListener(tcp.Addr()),
		handshakes:      handshakes{raw: syns, held: map[flow]*handshake{}},
		traffic:         newTraffic(),
		targets:         newTargetTable(),
		sessions:        sessionTable{open: map[*context.CancelFunc]proto.Target{}},
		asks:            semaphore.NewWeighted(maxAsks),
		connections:     semaphore.NewWeighted(maxConnections),
		requests:        semaphore.NewWeighted(maxRequests),
		dials:           semaphore.NewWeighted(maxCalls),
		reports:         semaphore.NewWeighted(maxCalls),
		lookups:         semaphore.NewWeighted(maxLookups),
	}
	g.names.allows = func(host plan.Host) bool { return host == plan.RequestHost || g.plan.Egress.AllowsName(host) }
	g.names.restore(hosts)
	g.roots = sync.OnceValues(func() (*x509.CertPool, error) { return g.fetchRoots(ctx) })
	server := g.newServer(ctx)
	defer server.Close()

	go g.serveFlush(ctx)
	go g.serveWithdrawals(ctx)
	go g.serveStateSaves(ctx)
	failed := make(chan error, 4)
	if syns != nil {
		defer syns.Close()
		go func() { failed <- g.serveSYNs(ctx) }()
	}
	go func() { failed <- server.Serve(g.httpConns) }()
	go func() { failed <- g.serveDatagrams(ctx, dns) }()
	go func() { failed <- g.accept(ctx, tcp) }()
	select {
	case err := <-failed:
		if ctx.Err() == nil {
			return err
		}
	case <-client.Done():
	case <-ctx.Done():
	}
	return nil
}

// accept runs until the listener is closed. It retries after any other error, which is
// usually a lack of descriptors and passes as connections end.
func (g *gateway) accept(ctx context.Context, tcp net.Listener) error {
	reported := false
	for {
		conn, err := tcp.Accept()
		if errors.Is(err, net.ErrClosed) {
			return err
		}
		if err != nil {
			if !reported {
				_ = g.deny(ctx, proto.Target{}, plan.DenyGatewayLimit, "new connections wait until others are closed: %v", err)
			}
			reported = true
			time.Sleep(acceptPause)
			continue
		}
		reported = false

		client, ok := conn.(socket)
		if !ok {
			_ = conn.Close()
			return fmt.Errorf("the listener gave a %T, not a TCP connection", conn)
		}
		if g.handshakes.deliver(client) {
			continue
		}
		if !g.connections.TryAcquire(1) {
			_ = g.deny(ctx, g.target(addrPort(client.LocalAddr())), plan.DenyGatewayLimit, "the sandbox has %d connections open, which is the limit; close some first", maxConnections)
			reset(client)
			continue
		}
		go func() {
			defer g.connections.Release(1)
			g.serveConn(ctx, client)
		}()
	}
}

// serveConn serves a connection that was accepted before anything was dialled.
func (g *gateway) serveConn(ctx context.Context, client socket) {
	defer client.Close()
	defer context.AfterFunc(ctx, func() { reset(client) })()

	if dest := addrPort(client.LocalAddr()); dest == nameServer {
		g.serveQueries(ctx, client)
	} else {
		g.serveTarget(ctx, g.target(dest), false, func(error) socket { return client })
	}
}

// serveTarget serves one connection. It calls accept for the workload's end, with the error
// of any dial. That returns nil if there is none to serve. An intercepted target is dialled
// before its first request only if the connect is held, and so can still fail.
func (g *gateway) serveTarget(ctx context.Context, target proto.Target, held bool, accept func(dialErr error) socket) {
	release, err := g.reserve(ctx, target, connectionCost)
	if err != nil {
		if client := accept(nil); client != nil {
			reset(client)
		}
		return
	}
	defer release()
	leave := g.targets.join(target)
	defer leave()
	ctx, remove := g.sessions.add(ctx, target)
	defer remove()

	var up *upstream
	verdict := g.plan.Egress.Connect(target.Host, target.Port)
	// A target that the plan denies is asked for too: the supervisor records it.
	dials := (held || !verdict.Allow || !verdict.Intercept) && target.Host != plan.RequestHost
	if dials {
		up, err = g.dial(ctx, target)
	}
	client := accept(err)
	if client == nil {
		if up != nil {
			_ = up.Close()
		}
		return
	}
	defer client.Close()
	defer context.AfterFunc(ctx, func() { reset(client) })()

	s := &session{gateway: g, target: target, socket: client, client: &peeker{Conn: rawSocket{client}}, leave: leave}
	credential, _ := g.plan.CredentialFor(target.Host, target.Port)
	// The route may have a rule that the plan does not.
	intercepted := !dials || verdict.Allow && verdict.Intercept || up != nil && up.route.Intercept
	if intercepted && dials {
		s.early.Store(&dialResult{up, err})
		defer s.dropEarly()
	}
	switch {
	case !intercepted && err != nil:
		s.reject(ctx, err)
	case !intercepted:
		s.inspected = up.route.Inspect
		s.carry(ctx, up)
	case credential.Protocol != plan.ProtocolHTTP:
		s.broker(ctx, credential)
	default:
		s.intercept(ctx)
	}
}

// A session is one connection from the workload.
type session struct {
	*gateway
	target proto.Target
	socket socket
	client *peeker     // reads socket
	leave  func() bool // see [targetTable.join]
	// inspected is set if the supervisor wants the TLS of a relayed connection inspected.
	inspected bool
	// early is the dial that decided the connect to an intercepted target, until [session.dial] takes it.
	early atomic.Pointer[dialResult]
	// certificateAsked is set from when the upstream asks for a client certificate until it replies without one.
	certificateAsked atomic.Bool
}

func addrPort(end net.Addr) netip.AddrPort {
	addr, _ := end.(*net.TCPAddr)
	return netip.AddrPortFrom(addr.AddrPort().Addr().Unmap(), addr.AddrPort().Port())
}

func (g *gateway) target(dest netip.AddrPort) proto.Target {
	host, ok := g.names.host(dest.Addr())
	if !ok {
		host = plan.Host(dest.Addr().String())
	}
	return proto.Target{Host: host, Port: dest.Port()}
}

// isSpellingOf reports whether name, which an upstream will read, is a spelling of host.
// It must be ASCII, since an upstream may not map other characters as IDNA does.
func isSpellingOf(name string, host plan.Host) bool {
	if name == string(host) {
		return true
	}
	parsed, err := plan.ParseHost(name)
	return err == nil && parsed == host && !strings.ContainsFunc(name, func(r rune) bool { return r > unicode.MaxASCII })
}

// fetch returns the bytes that follow the supervisor's response to op.
func fetch(ctx context.Context, supervisor *wire.Client, op wire.Op[wire.None, wire.None]) ([]byte, error) {
	_, stream, err := op.Open(ctx, supervisor, wire.None{})
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	return io.ReadAll(stream.Reader(wire.Stdout))
}

// deny records a denial and then returns it.
func (g *gateway) deny(ctx context.Context, target proto.Target, code plan.DenialCode, format string, args ...any) error {
	refusal := proto.Refusal(fmt.Sprintf(format, args...))
	report(ctx, g, proto.OpDeny, proto.Denial{Target: target, Code: code, Reason: refusal})
	return refusal
}
