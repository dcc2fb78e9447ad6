package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func ofType(t record.Type) func(record.Event) bool {
	return func(e record.Event) bool { return e.Type == t }
}

func withTraffic(o options) (options, *Traffic) {
	traffic := NewTraffic()
	o.configure = func(c *handlerConfig) { c.Traffic = traffic }
	return o, traffic
}

func TestEachNameIsRecordedOnce(t *testing.T) {
	s := start(t, allow("a.test"))
	for _, name := range []string{"a.test", "A.TEST.", "denied.test", "a.test"} {
		s.query(name)
	}
	_, _, err := (&dns.Client{Timeout: hang}).Exchange(new(dns.Msg).SetQuestion(`\027[2J.leak.test.`, dns.TypeTXT), s.dnsAddr)
	equal(t, "error", err, nil)

	var got []string
	for _, e := range s.recorded(ofType(record.TypeDNS)) {
		got = append(got, e.Query+" "+e.Host)
	}
	equal(t, "lookups", strings.Join(got, ", "), `A a.test, A denied.test, TXT \027[2j.leak.test`)
}

func TestGatewayCannotFloodTheLogWithReports(t *testing.T) {
	o, traffic := withTraffic(options{})
	s, client := impersonate(t, o)
	traffic.lookups.Store(gateway.MaxLookups - 1)
	for range 4 {
		must(gateway.OpLookup.Call(t.Context(), client, gateway.Lookup{Name: "a.test"}))
	}
	_, err := gateway.OpClosed.Call(t.Context(), client, gateway.Closed{Target: gateway.Target{Host: "a.test", Port: 443}})
	if got := s.recorded(anyEvent); err == nil || len(got) != 2 || got[0].Type != record.TypeDNS || got[1].Limit != "dns" {
		t.Errorf("want one lookup, the limit and a refusal; got %+v, %v", got, err)
	}
}

func TestSplicedBytesAreCountedExactly(t *testing.T) {
	const up, down = 300_000, 1_000_000
	server := serveTCP(t, func(conn net.Conn) {
		_, _ = io.CopyN(io.Discard, conn, up)
		_, _ = conn.Write(make([]byte, down))
		_, _ = io.Copy(io.Discard, conn)
	})
	o, traffic := withTraffic(allow(server.as("a.test")))
	s := start(t, o)
	conn := s.dial(server.as("a.test"))
	must(conn.Write(make([]byte, up)))
	must(io.CopyN(io.Discard, conn, down))

	equal(t, "unreported", traffic.Flush(t.Context()), 0)
	ends := s.recorded(ofType(record.TypeClose))
	equal(t, "ends", len(ends), 1)
	e := ends[0]
	equal(t, "end", fmt.Sprintln(e.Endpoint(), e.Sent, e.Received, e.Duration > 0, e.Reason),
		fmt.Sprintln(server.as("a.test"), up, down, true, "open until the sandbox ended"))
}

func TestEachConnectionEndsOnceInTheRecord(t *testing.T) {
	const size = 100_000
	server := serveWeb(t, "https", 1, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, size)) })
	closed := listen(t, "127.0.0.1:0")
	equal(t, "error", closed.Close(), nil)
	o := withCredential(server.as("a.test"))
	o.job += "\n" + allow(closed.as("b.test")).job
	o, traffic := withTraffic(o)
	s := start(t, o)
	s.get("https://"+server.as("a.test"), "Connection", "close").want(200)
	s.get("http://" + closed.as("b.test")).want(502)
	s.get("http://denied.test").want(403)

	equal(t, "unreported", traffic.Flush(t.Context()), 0)
	ends := map[string]record.Event{}
	for _, e := range s.recorded(ofType(record.TypeClose)) {
		ends[e.Host] = e
	}
	if a, b := ends["a.test"], ends["b.test"]; len(s.recorded(ofType(record.TypeClose))) != 2 ||
		a.Sent == 0 || a.Received < size || a.Received > size*11/10 || !strings.Contains(b.Reason, "no address answered") {
		t.Errorf("recorded %+v", ends)
	}
}

func TestSilentGatewayLeavesConnectionsUnreported(t *testing.T) {
	o, traffic := withTraffic(allow("a.test"))
	_, client := impersonate(t, o)
	_, stream, err := gateway.OpDial.Open(t.Context(), client, gateway.Target{Host: "a.test", Port: 443})
	defer must(stream, err).Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	equal(t, "unreported", traffic.Flush(ctx), 1)
}

func TestDialThatTheWorkloadAbandonsIsAccountedFor(t *testing.T) {
	server := serveWeb(t, "https", 1, hello)
	ctx, leave := context.WithCancel(t.Context())
	left := make(chan struct{})
	o := withCredential(server.as("a.test"))
	o.configure = func(c *handlerConfig) {
		c.Permit = func(netip.AddrPort) (func(), error) {
			leave()
			<-left
			return func() {}, nil
		}
	}
	s := start(t, o)
	_, err := s.client(1).Do(must(http.NewRequestWithContext(ctx, http.MethodGet, "https://"+server.as("a.test"), nil)))
	equal(t, "abandoned", errors.Is(err, context.Canceled), true)
	await(t, "the request's end", func() bool { return len(s.recorded(isRequest)) == 1 })
	s.query("b.test") // a round trip, in which the gateway closes the connection
	close(left)
	await(t, "the connection's end", func() bool { return len(s.recorded(ofType(record.TypeClose))) == 1 })
}
