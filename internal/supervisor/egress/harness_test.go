package egress

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/paddock-sandbox/paddock/internal/gateway"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/approval"
	"github.com/paddock-sandbox/paddock/internal/supervisor/ledger"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// These tests run a real gateway against this package, on loopback, and play the
// workload with real clients.

const (
	secret = "sk-Live-0123456789abcdef"
	// hang ends a test that would otherwise wait for ever.
	hang = time.Minute
)

// options describe a sandbox. Policy and job are HCL.
type options struct {
	policy, job string
	publicOnly  bool // loopback is not permitted
	configure   func(*handlerConfig)
}

func allow(entries ...string) options {
	return options{job: fmt.Sprintf(`egress { allow = ["%s"] }`, strings.Join(entries, `", "`))}
}

// withCredential binds the secret to one host.
func withCredential(host string, settings ...string) options {
	return options{job: `credentials = ["key"]`, policy: fmt.Sprintf(`credential "key" {
		from_env = "UNUSED"
		hosts = [%q]
		%s
	}`, host, strings.Join(settings, "\n"))}
}

// A testSandbox is the workload's view of a gateway, and what the host saw of it.
type testSandbox struct {
	t        testing.TB
	caPEM    []byte
	roots    *x509.CertPool // the sandbox's CA and the upstreams'
	listener *steering
	dnsAddr  string
	resolver *hostResolver
	secret   atomic.Value
	queue    approval.Queue
	stop     func()

	mu        sync.Mutex
	events    []record.Event
	permitted []netip.AddrPort
	permits   sync.WaitGroup
}

func (o options) plan(t testing.TB) plan.Plan {
	t.Helper()
	spec := must(policy.ParseSpec("job.hcl", []byte(o.job)))
	spec.Image, spec.Command = "alpine", "true"
	req := policy.Request{Spec: spec, Operator: true}
	if !o.publicOnly {
		req.AllowPrivate = []string{"127.0.0.0/8", "::1/128"}
	}
	return must(must(policy.Parse("policy.hcl", []byte(o.policy))).Decide(req))
}

func newSandbox(t testing.TB, o options) (*testSandbox, handlerConfig) {
	s := &testSandbox{t: t, resolver: newHostResolver(t)}
	s.secret.Store(secret)
	cfg := handlerConfig{
		Plan:       o.plan(t),
		Approvals:  &s.queue,
		CancelKeys: t.TempDir(),
		Grow:       func(plan.Size) error { return nil },
		UpstreamCA: upstreamCert().pem,
		Secret:     func(context.Context, string) (string, error) { return s.secret.Load().(string), nil },
		LogEvent: func(e record.Event) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.events = append(s.events, e)
			if isDenial(e) != slices.Contains(plan.DenialCodes(), e.Code) {
				t.Errorf("every denial, and nothing else, must have a code: %+v", e)
			}
		},
		Permit: func(addr netip.AddrPort) (func(), error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if !addr.Addr().IsLoopback() {
				return nil, errors.New("tests stay on loopback")
			}
			s.permitted = append(s.permitted, addr)
			s.permits.Add(1)
			return s.permits.Done, nil
		},
		resolver: s.resolver.client,
	}
	if o.configure != nil {
		o.configure(&cfg)
	}
	if cfg.Budgets == nil {
		cfg.Budgets = newBudgets(cfg.Plan, plan.Payer{Namespace: "default", Task: "task"}, ledger.InDir(t.TempDir()), nil)
		t.Cleanup(func() { _ = cfg.Budgets.end(context.Background()) })
	}
	return s, cfg
}

// serve answers a gateway as a [Service] would, with defaults for the state that a test leaves out.
func serve(ctx context.Context, gatewayConn io.ReadWriteCloser, cfg handlerConfig) (ca []byte, err error) {
	cfg.Traffic, cfg.GatewayState = cmp.Or(cfg.Traffic, NewTraffic()), NewGatewayState(nil)
	cfg.Access = cmp.Or(cfg.Access, newLiveAccess(plan.Access{Plan: cfg.Plan}))
	cfg.HostRequests = cmp.Or(cfg.HostRequests, newHostRequests(cfg.Access, false, cfg.LogEvent))
	s, err := newGatewayHandler(cfg)
	if err != nil {
		return nil, err
	}
	return s.serve(ctx, gatewayConn)
}

func start(t testing.TB, o options) *testSandbox {
	t.Helper()
	s, cfg := newSandbox(t, o)
	udp := must(net.ListenPacket("udp", "127.0.0.1:0"))
	s.dnsAddr = udp.LocalAddr().String()
	s.listener = &steering{Listener: must(net.Listen("tcp", "127.0.0.1:0")), dests: map[string]netip.AddrPort{}}

	near, far := net.Pipe()
	ended := make(chan error)
	go func() { ended <- gateway.Serve(context.Background(), far, s.listener, udp, nil) }()
	ctx, cancel := context.WithCancel(context.Background())
	s.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			t.Errorf("gateway: %v", err)
		}
	})
	t.Cleanup(s.stop)
	s.caPEM = must(serve(ctx, near, cfg))
	s.roots = x509.NewCertPool()
	s.roots.AppendCertsFromPEM(s.caPEM)
	s.roots.AppendCertsFromPEM(upstreamCert().pem)
	return s
}

// steering stands in for the kernel: it gives each connection the local address
// that its client meant.
type steering struct {
	net.Listener
	failures atomic.Int32 // how many accepts are yet to fail

	mu    sync.Mutex
	dests map[string]netip.AddrPort
}

type steeredConn struct {
	*net.TCPConn
	dest netip.AddrPort
}

func (c steeredConn) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(c.dest) }

func (l *steering) Accept() (net.Conn, error) {
	if l.failures.Add(-1) >= 0 {
		return nil, syscall.EMFILE
	}
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return steeredConn{conn.(*net.TCPConn), l.dests[conn.RemoteAddr().String()]}, nil
}

func (l *steering) dial(dest netip.AddrPort) (net.Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	conn, err := net.Dial("tcp", l.Addr().String())
	if err == nil {
		l.dests[conn.LocalAddr().String()] = dest
	}
	return conn, err
}

func (s *testSandbox) query(name string) *dns.Msg {
	reply, _, err := (&dns.Client{Timeout: hang}).Exchange(new(dns.Msg).SetQuestion(dns.Fqdn(name), dns.TypeA), s.dnsAddr)
	return must(reply, err)
}

// dialContext resolves and connects as a workload does.
func (s *testSandbox) dialContext(_ context.Context, _, hostPort string) (net.Conn, error) {
	host, port, _ := net.SplitHostPort(hostPort)
	if net.ParseIP(host) == nil {
		host = s.query(host).Answer[0].(*dns.A).A.String()
	}
	return s.listener.dial(netip.MustParseAddrPort(net.JoinHostPort(host, port)))
}

func (s *testSandbox) dial(hostPort string) *net.TCPConn {
	conn := must(s.dialContext(context.Background(), "tcp", hostPort))
	_ = conn.SetDeadline(time.Now().Add(hang))
	s.t.Cleanup(func() { _ = conn.Close() })
	return conn.(*net.TCPConn)
}

// client speaks one version of HTTP, with TLS or without, and adds nothing.
func (s *testSandbox) client(version int) *http.Client {
	var protocols http.Protocols
	protocols.SetHTTP1(version == 1)
	protocols.SetHTTP2(version == 2)
	protocols.SetUnencryptedHTTP2(version == 2)
	transport := &http.Transport{
		DialContext:           s.dialContext,
		TLSClientConfig:       &tls.Config{RootCAs: s.roots},
		Protocols:             &protocols,
		DisableCompression:    true,
		ExpectContinueTimeout: hang,
	}
	s.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport, Timeout: hang}
}

func eachVersion(t *testing.T, test func(t *testing.T, version int)) {
	for _, version := range []int{1, 2} {
		t.Run(fmt.Sprint("HTTP", version), func(t *testing.T) { test(t, version) })
	}
}

type reply struct {
	*http.Response
	t    testing.TB
	body string
}

// do sends a request with headers given as names and values in turn.
func (s *testSandbox) do(c *http.Client, method, url string, headers ...string) reply {
	s.t.Helper()
	req := must(http.NewRequest(method, url, nil))
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Add(pair[0], pair[1])
	}
	req.Host = req.Header.Get("Host")
	return s.send(c, req)
}

func (s *testSandbox) send(c *http.Client, req *http.Request) reply {
	s.t.Helper()
	res, err := c.Do(req)
	if err != nil {
		s.t.Fatal(err)
	}
	defer res.Body.Close()
	return reply{res, s.t, string(must(io.ReadAll(res.Body)))}
}

func (s *testSandbox) get(url string, headers ...string) reply {
	s.t.Helper()
	return s.do(s.client(1), http.MethodGet, url, headers...)
}

func (r reply) want(status int, phrases ...string) reply {
	r.t.Helper()
	if r.StatusCode != status || !containsAll(r.body, phrases) {
		r.t.Fatalf("got %d %q, want %d with %q", r.StatusCode, r.body, status, phrases)
	}
	return r
}

func (s *testSandbox) recorded(keep func(record.Event) bool) []record.Event {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.events), func(e record.Event) bool { return !keep(e) })
}

func anyEvent(record.Event) bool    { return true }
func isDenial(e record.Event) bool  { return e.Verdict == record.Deny }
func isRequest(e record.Event) bool { return e.Type == record.TypeHTTP }

// wantDenial checks the latest denial. It never waits: the record comes first.
func (s *testSandbox) wantDenial(host string, phrases ...string) {
	s.t.Helper()
	denials := s.recorded(isDenial)
	if len(denials) == 0 {
		s.t.Fatalf("no denial among %+v", s.recorded(anyEvent))
	}
	e := denials[len(denials)-1]
	if e.Type != record.TypeNet || e.Source != record.Host || e.Host != host || !containsAll(e.Reason, phrases) {
		s.t.Fatalf("recorded %+v, want a denial of %s with %q", e, host, phrases)
	}
}

func wantReset(t testing.TB, conn net.Conn) {
	t.Helper()
	if got, err := io.ReadAll(conn); len(got) > 0 || !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("read %q, %v; want a reset", got, err)
	}
}

// converse sends one thing and expects another.
func converse(t testing.TB, conn net.Conn, send, want string) {
	t.Helper()
	if send != "" {
		must(io.WriteString(conn, send))
	}
	got := make([]byte, len(want))
	if _, err := io.ReadFull(conn, got); err != nil || string(got) != want {
		t.Fatalf("after %.80q read %.80q, %v; want %.80q", send, got, err, want)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func containsAll(text string, phrases []string) bool {
	return !slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(text, p) })
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
