// Package egress is the supervisor's side of a sandbox's network. The gateway
// (package gateway) parses what the workload sends and may be subverted by it, so
// whatever needs trust happens here: deciding on each connection and HTTP
// request, resolving names, opening the kernel's filter, counting against budgets,
// handing out secrets and writing the record.
package egress

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/approval"
	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A handlerConfig is what a gatewayHandler needs. Its functions are called concurrently,
// and may still be called just after serving has ended.
type handlerConfig struct {
	// Plan has the budgets and the credentials. Only Access says what may be reached.
	Plan   plan.Plan
	Access *liveAccess
	// HostRequests holds the workload's requests for hosts.
	HostRequests *HostRequests
	// UpstreamCA holds PEM certificates to trust besides the host's own roots.
	UpstreamCA []byte
	// Proxy is the operator's proxy, as http://[user:password@]host:port, or "".
	Proxy string
	// NoProxy lists what is dialled directly, in the syntax of NO_PROXY's entries.
	NoProxy []string
	// Forbidden is never dialled, whatever the plan says. An unspecified address,
	// or any of the host's own, stands for loopback and all of the host's own.
	// An unspecified one stands for every other non-public address as well.
	Forbidden []netip.AddrPort
	// Network is the namespace that the gateway dials from, or nil for the caller's.
	Network *os.File
	// CancelKeys is the directory for the keys of open database sessions.
	CancelKeys string

	// Permit lets the gateway connect to an address until release is called.
	Permit func(netip.AddrPort) (release func(), err error)
	// Grow sets the sandbox's memory limit to so much above the plan's.
	Grow func(extra plan.Size) error
	// Secret returns a credential's current value. It is called for each request,
	// and its errors are shown to the workload.
	Secret func(ctx context.Context, credential string) (string, error)
	// Reject is told of a secret to which a host has answered 401, if that is an exchanged token.
	Reject func(ctx context.Context, credential, secret string)
	// Headers are for hosts that have no credential. It may be nil.
	Headers *HeaderRules
	// Budgets limit the use of the credentials.
	Budgets *budgets
	// Approvals holds the requests that need approval, which name Task as their sender.
	Approvals *approval.Queue
	Task      string
	// LogEvent adds an event to the audit log. It does not block for long.
	LogEvent func(record.Event)
	// Traffic counts the open connections.
	Traffic *Traffic
	// GatewayState loads and saves the gateway's CA and names.
	GatewayState *GatewayState

	resolver *net.Resolver // set only by tests
}

// A gatewayHandler answers the calls of one sandbox's gateway. A [Service] runs it.
type gatewayHandler struct {
	handlerConfig
	proxy     *proxy
	limiter   *rate.Limiter // of new connections
	denials   *rate.Limiter
	rootsSent atomic.Bool
	admitted  admissions

	mu          sync.Mutex
	connections int
	extraMemory plan.Size
}

// errGatewayEnded is the error of serve when the gateway hangs up before its hello.
var errGatewayEnded = errors.New("the gateway ended before it was ready")

// serve answers a gateway in the background until ctx or the connection ends, and
// then closes the connection. It returns the PEM certificate of the sandbox's CA
// as soon as the gateway has reported it.
func (h *gatewayHandler) serve(ctx context.Context, gatewayConn io.ReadWriteCloser) (ca []byte, err error) {
	hello, ended := make(chan []byte, 1), make(chan struct{})
	mux := wire.Mux{}
	gateway.OpHello.Handle(mux, func(_ context.Context, req gateway.Hello) (gateway.Rules, error) {
		select {
		case hello <- req.CA:
		default:
		}
		return gateway.Rules{Egress: h.Plan.Egress, Credentials: h.Plan.Credentials}, nil
	})
	gateway.OpRoots.HandleStream(mux, h.serveRoots)
	gateway.OpDial.HandleStream(mux, h.serveDial)
	gateway.OpRequest.HandleStream(mux, h.serveRequests)
	gateway.OpPostgres.HandleStream(mux, h.servePostgres)
	gateway.OpSSH.HandleStream(mux, h.serveSSH)
	gateway.OpCertificate.HandleStream(mux, h.serveCertificate)
	gateway.OpWithdrawn.Handle(mux, h.serveWithdrawn)
	gateway.OpAsk.HandleStream(mux, h.HostRequests.serveAsk)
	gateway.OpGrow.Handle(mux, h.serveGrow)
	gateway.OpDeny.Handle(mux, h.serveDeny)
	gateway.OpMasked.Handle(mux, h.serveMasked)
	gateway.OpLookup.Handle(mux, h.serveLookup)
	gateway.OpClosed.Handle(mux, h.serveClosed)
	gateway.OpFlush.HandleStream(mux, h.serveFlush)
	h.GatewayState.handle(mux)
	go func() {
		defer close(ended)
		mux.Serve(ctx, wire.Coalesce(gatewayConn))
	}()

	select {
	case der := <-hello:
		if _, err := x509.ParseCertificate(der); err != nil {
			_ = gatewayConn.Close()
			return nil, fmt.Errorf("read the gateway's CA: %w", err)
		}
		return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), nil
	case <-ended:
		return nil, errors.Join(errGatewayEnded, context.Cause(ctx))
	}
}

func newGatewayHandler(cfg handlerConfig) (*gatewayHandler, error) {
	if len(cfg.UpstreamCA) > 0 && !x509.NewCertPool().AppendCertsFromPEM(cfg.UpstreamCA) {
		return nil, errors.New("the upstream CA file holds no certificate; give one in PEM form")
	}
	for _, c := range cfg.Plan.Credentials {
		if _, err := readCACert(c); err != nil {
			return nil, fmt.Errorf("credential %q: %w", c.Name, err)
		}
	}
	proxy, err := parseProxy(cfg.Proxy, cfg.NoProxy)
	if err != nil {
		return nil, err
	}
	if cfg.resolver == nil {
		// The C library would not find a name with a final dot in /etc/hosts.
		cfg.resolver = &net.Resolver{PreferGo: true}
	}
	perSecond := cfg.Plan.Egress.Budget.ConnectionsPerSecond
	return &gatewayHandler{
		handlerConfig: cfg,
		proxy:         proxy,
		admitted:      admissions{byTarget: map[gateway.Target]*admission{}},
		limiter:       rate.NewLimiter(rate.Limit(perSecond), perSecond),
		denials:       rate.NewLimiter(denialsPerSecond, denialBurst),
	}, nil
}

func (h *gatewayHandler) serveRoots(_ context.Context, _ wire.None, stream *wire.Stream) error {
	alreadySent := h.rootsSent.Swap(true)
	if alreadySent {
		return wire.Conflict.Errorf("the roots were already sent") // they are large, so a gateway gets them once
	}
	return sendBytes(stream, append(pemcert.System(), pemcert.Only(h.UpstreamCA)...))
}

// serveGrow makes room for the gateway's connections. The workload cannot use it, since
// it has a cgroup of its own or a VM of a fixed size.
func (h *gatewayHandler) serveGrow(_ context.Context, extra plan.Size) (wire.None, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if extra <= h.extraMemory || extra > gateway.MaxExtraMemory {
		return wire.None{}, wire.Limit.Errorf("the gateway asked for %s, and may have more than %s and at most %s", extra, h.extraMemory, gateway.MaxExtraMemory)
	}
	if err := h.Grow(extra); err != nil {
		return wire.None{}, fmt.Errorf("raise the sandbox's memory limit: %w", err)
	}
	h.extraMemory = extra
	return wire.None{}, nil
}

// sendBytes sends an empty response, and then data in Stdout frames.
func sendBytes(stream *wire.Stream, data []byte) error {
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	w := stream.Writer(wire.Stdout)
	if _, err := w.Write(data); err != nil {
		return err
	}
	return w.Close()
}
