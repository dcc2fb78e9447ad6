package egress

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func passThrough(host string) options {
	return options{job: fmt.Sprintf("egress {\nallow = [%q]\npassthrough = [%[1]q]\n}", host)}
}

// withPrivateCA hides the upstreams' CA from the gateway. The workload still trusts it.
func withPrivateCA(o options) options {
	o.configure = func(c *handlerConfig) { c.UpstreamCA = nil }
	return o
}

// dialTLS connects to a.test as a client that offers no protocol, unless configure says otherwise.
func (s *testSandbox) dialTLS(host string, configure ...func(*tls.Config)) *tls.Conn {
	config := &tls.Config{ServerName: "a.test", RootCAs: s.roots}
	for _, change := range configure {
		change(config)
	}
	return tls.Client(s.dial(host), config)
}

func offering(protocols ...string) func(*tls.Config) {
	return func(c *tls.Config) { c.NextProtos = protocols }
}

func withClientCertificate(c *tls.Config) { c.Certificates = serverTLS().Certificates }

func isUntouched(conn *tls.Conn) bool {
	return bytes.Equal(conn.ConnectionState().PeerCertificates[0].Raw, upstreamCert().Certificate.Certificate[0])
}

func serveTLS(t *testing.T, config *tls.Config, handle func(net.Conn)) *upstream {
	return serveTCP(t, func(raw net.Conn) {
		conn := tls.Server(raw, config)
		defer conn.Close()
		handle(conn)
	})
}

// answerRequests is a web server that knows nothing of ALPN.
func answerRequests(conn net.Conn) {
	for in := bufio.NewReader(conn); ; {
		if _, err := http.ReadRequest(in); err != nil {
			return
		}
		fmt.Fprint(conn, noContent)
	}
}

const noContent = "HTTP/1.1 204 No Content\r\n\r\n"

func requestFor(host string) string { return "GET / HTTP/1.1\r\nHost: " + host + "\r\n\r\n" }

func (s *testSandbox) awaitDenial(t *testing.T, code plan.DenialCode, phrases ...string) {
	t.Helper()
	eventually(t, "a denial", func() bool { return len(s.recorded(isDenial)) > 0 })
	equal(t, "code", s.recorded(isDenial)[0].Code, code)
	s.wantDenial("a.test", phrases...)
}

func TestPassthroughLeavesTLSUntouched(t *testing.T) {
	host := serveWeb(t, "https", 1, hello).as("a.test")
	s := start(t, passThrough(host))
	conn := s.dialTLS(host)
	converse(t, conn, requestFor("a.test"), "HTTP/1.1 200")
	equal(t, "untouched", isUntouched(conn), true)
	equal(t, "recorded requests", len(s.recorded(isRequest)), 0)
	converse(t, s.dialTLS(host, func(c *tls.Config) { c.ServerName = "b.test" }), requestFor("b.test"), "HTTP/1.1 403")
}

func TestNoOfferAvoidsInspection(t *testing.T) {
	for name, server := range map[string]*upstream{
		"with ALPN":    serveWeb(t, "https", 2, func(http.ResponseWriter, *http.Request) {}),
		"without ALPN": serveTLS(t, serverTLS(), answerRequests),
	} {
		t.Run(name, func(t *testing.T) {
			host := server.as("a.test")
			s := start(t, allow(host))
			for _, offer := range [][]string{nil, {"postgresql"}, {"http/1.1"}, {"other", "http/1.1"}} {
				converse(t, s.dialTLS(host, offering(offer...)), requestFor("a.test"), "HTTP/1.1 20")
				converse(t, s.dialTLS(host, offering(offer...)), requestFor("b.test"), "HTTP/1.1 403")
			}
			equal(t, "connections", server.conns.Load(), 8)
		})
	}
}

// oddRecord gives its first record a version that no standard has, and that Go's servers accept.
type oddRecord struct {
	net.Conn
	done bool
}

func (c *oddRecord) Write(p []byte) (int, error) {
	if !c.done {
		c.done, p = true, append([]byte{p[0], 2}, p[2:]...)
	}
	return c.Conn.Write(p)
}

func TestHelloThatOnlyTheServerReadsIsRefused(t *testing.T) {
	server := serveWeb(t, "https", 1, hello)
	s := start(t, allow(server.as("a.test")))
	handshake := func(conn net.Conn) error {
		return tls.Client(&oddRecord{Conn: conn}, &tls.Config{ServerName: "b.test", RootCAs: s.roots}).Handshake()
	}
	direct := must(net.Dial("tcp", server.Addr().String()))
	defer direct.Close()
	equal(t, "error with no gateway", handshake(direct), nil)
	equal(t, "refused", handshake(s.dial(server.as("a.test"))) != nil, true)
	s.wantDenial("a.test", "could not read")
}

func TestTLSThatIsNotHTTP(t *testing.T) {
	greet := func(conn net.Conn) {
		fmt.Fprint(conn, "* OK ready\r\n")
		echo(conn)
	}
	mutual, strict := serverTLS(), serverTLS()
	mutual.ClientAuth, strict.NextProtos = tls.RequireAnyClientCert, []string{"imap"}
	for name, c := range map[string]struct {
		config             *tls.Config
		private, untouched bool
	}{
		"public CA":          {config: serverTLS()},
		"private CA":         {config: serverTLS(), private: true, untouched: true},
		"client certificate": {config: mutual, untouched: true},
		"its own ALPN":       {config: strict, untouched: true},
	} {
		t.Run(name, func(t *testing.T) {
			server := serveTLS(t, c.config, greet)
			o := allow(server.as("a.test"))
			if c.private {
				o = withPrivateCA(o)
			}
			s := start(t, o)
			for range 2 {
				conn := s.dialTLS(server.as("a.test"), offering("imap"), withClientCertificate)
				converse(t, conn, "", "* OK ready\r\n")
				converse(t, conn, "a LOGIN\r\n", "a LOGIN\r\n")
				converse(t, conn, "last", "")
				equal(t, "error", conn.CloseWrite(), nil)
				equal(t, "reply after a half-close", string(must(io.ReadAll(conn))), "last")
				equal(t, "untouched", isUntouched(conn), c.untouched)
			}
			equal(t, "at most one more connection", server.conns.Load() <= 3, true)
			equal(t, "denials", len(s.recorded(isDenial)), 0)
		})
	}
	t.Run("the client speaks first", func(t *testing.T) {
		host := serveTLS(t, serverTLS(), echo).as("a.test")
		converse(t, start(t, allow(host)).dialTLS(host), "*1\r\n$4\r\nPING\r\n", "*1\r\n$4\r\nPING\r\n")
	})
}

func TestUpgradeIsInspected(t *testing.T) {
	const switching = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n"
	host := serveTLS(t, serverTLS(), func(conn net.Conn) {
		fmt.Fprintf(conn, switching, must(http.ReadRequest(bufio.NewReader(conn))).Header.Get("Upgrade"))
		echo(conn)
	}).as("a.test")
	s := start(t, allow(host))
	for _, protocol := range []string{"websocket", "SPDY/3.1"} {
		conn := s.dialTLS(host, offering("http/1.1"))
		converse(t, conn, "GET / HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: "+protocol+"\r\n\r\n", fmt.Sprintf(switching, protocol))
		converse(t, conn, "any bytes", "any bytes")
	}
	eventually(t, "both to be recorded", func() bool { return len(s.recorded(isRequest)) == 2 })
}

func TestUpstreamWithAPrivateCA(t *testing.T) {
	server := serveWeb(t, "https", 1, hello)
	host := server.as("a.test")
	s := start(t, withPrivateCA(allow(host)))
	s.get("https://"+host).want(502, "unknown authority", "upstream_ca", "--passthrough "+host)
	converse(t, s.dialTLS(host), requestFor("b.test"), "HTTP/1.1 502")
	equal(t, "requests", server.requests.Load(), 0)
	start(t, withPrivateCA(passThrough(host))).get("https://" + host).want(200)
}

func TestRejectedCertificateIsExplained(t *testing.T) {
	host := serveWeb(t, "https", 1, hello).as("a.test")
	pinned := func(c *tls.Config) {
		c.RootCAs = x509.NewCertPool()
		c.RootCAs.AppendCertsFromPEM(upstreamCert().pem)
	}
	converse(t, start(t, passThrough(host)).dialTLS(host, pinned), requestFor("a.test"), "HTTP/1.1 200")

	t.Run("by an alert", func(t *testing.T) {
		s := start(t, allow(host))
		equal(t, "rejected", s.dialTLS(host, pinned).Handshake() != nil, true)
		s.awaitDenial(t, plan.DenyCertificate, "egress.passthrough", "--passthrough "+host)
	})
	t.Run("by hanging up", func(t *testing.T) {
		s := start(t, allow(host))
		conn := s.dialTLS(host)
		equal(t, "error", conn.Handshake(), nil)
		_ = conn.Close()
		s.awaitDenial(t, plan.DenyCertificate, "egress.passthrough")
	})
	t.Run("a spare connection is not that", func(t *testing.T) {
		s := start(t, allow(host))
		converse(t, s.dialTLS(host), requestFor("a.test"), "HTTP/1.1 200")
		spare := s.dialTLS(host)
		equal(t, "error", spare.Handshake(), nil)
		_ = spare.CloseWrite()
		_, _ = io.ReadAll(spare)
		equal(t, "denials", len(s.recorded(isDenial)), 0)
	})
}

func TestUpstreamThatNeedsAClientCertificate(t *testing.T) {
	serve := func(version uint16, auth tls.ClientAuthType) string {
		config := serverTLS()
		config.MaxVersion, config.ClientAuth, config.NextProtos = version, auth, []string{"http/1.1"}
		return serveTLS(t, config, answerRequests).as("a.test")
	}
	for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
		host := serve(version, tls.RequireAnyClientCert)
		converse(t, start(t, passThrough(host)).dialTLS(host, withClientCertificate), requestFor("a.test"), noContent)
		s := start(t, allow(host))
		s.get("https://"+host).want(403, "client certificate", "egress.passthrough")
		s.awaitDenial(t, plan.DenyClientCertificate)
		start(t, withCredential(host)).get("https://"+host).want(403, "client certificate", "has a credential")

		host = serve(version, tls.RequestClientCert)
		s = start(t, allow(host))
		s.get("https://" + host).want(204)
		converse(t, s.dialTLS(host, withClientCertificate), requestFor("a.test"), "HTTP/1.1 403")
		s.awaitDenial(t, plan.DenyClientCertificate, "egress.passthrough")
	}
}

func TestUpstreamThatTiresBeforeTheFirstRequest(t *testing.T) {
	config := serverTLS()
	config.NextProtos = []string{"http/1.1"}
	var calls atomic.Int32
	left := make(chan struct{})
	host := serveTLS(t, config, func(conn net.Conn) {
		if calls.Add(1) > 1 {
			answerRequests(conn)
			return
		}
		_ = conn.(*tls.Conn).Handshake()
		_ = conn.Close()
		close(left)
	}).as("a.test")
	conn := start(t, allow(host)).dialTLS(host, offering("http/1.1"))
	equal(t, "error", conn.Handshake(), nil)
	<-left
	converse(t, conn, requestFor("a.test"), noContent)
}

func TestGatewaysMemoryIsBounded(t *testing.T) {
	host := serveWeb(t, "https", 2, func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}).as("a.test")
	var extra atomic.Int64
	o := allow(host)
	o.configure = func(c *handlerConfig) {
		c.Grow = func(size plan.Size) error { extra.Store(int64(size)); return nil }
	}
	s := start(t, o)
	c := s.client(2)
	var open []io.Closer
	works := func() bool {
		res := must(c.Get("https://" + host))
		open = append(open, res.Body)
		t.Cleanup(func() { _ = res.Body.Close() })
		return res.StatusCode == http.StatusOK
	}
	equal(t, "a first request works, with no more memory", works() && extra.Load() == 0, true)
	for ok := true; ok; {
		ok = works()
	}
	s.wantDenial("a.test", "all of the gateway's 256MiB")
	equal(t, "extra memory", plan.Size(extra.Load()), gateway.MaxExtraMemory)
	_ = open[0].Close()
	eventually(t, "room for a request", works)
}

func TestAPushMovesItsHostToHTTP1(t *testing.T) {
	host, other := serveWeb(t, "https", 2, hello).as("a.test"), serveWeb(t, "https", 2, hello).as("a.test")
	s := start(t, allow(host, other))
	either := s.client(2)
	either.Transport.(*http.Transport).Protocols.SetHTTP1(true)
	s.do(either, http.MethodGet, "https://"+host+"/app/info/refs?service=git-upload-pack").want(200, "HTTP/2")
	s.do(either, http.MethodGet, "https://"+host+"/app/info/refs?service=git-receive-pack").want(200, "HTTP/2")
	either.CloseIdleConnections()
	s.do(either, http.MethodPost, "https://"+host+"/app/git-receive-pack").want(200, "HTTP/1")
	s.do(s.client(2), http.MethodGet, "https://"+host).want(200, "HTTP/2")
	s.do(either, http.MethodGet, "https://"+other).want(200, "HTTP/2")
}
