package egress

import (
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// impersonate plays a gateway that has been subverted.
func impersonate(t *testing.T, o options) (*testSandbox, *wire.Client) {
	s, cfg := newSandbox(t, o)
	near, far := net.Pipe()
	client := wire.NewClient(far)
	go func() {
		_, _ = gateway.OpHello.Call(t.Context(), client, gateway.Hello{CA: upstreamCert().Certificate.Certificate[0]})
	}()
	must(serve(t.Context(), near, cfg))
	return s, client
}

func TestSupervisorDecidesForItself(t *testing.T) {
	o := withCredential("a.test")
	o.job += "\negress {\nallow = [\"*.b.test\"]\ndeny = [\"no.b.test\"]\n}"
	s, client := impersonate(t, o)
	dial := func(host plan.Host) gateway.Route {
		return must(gateway.OpDial.Call(t.Context(), client, gateway.Target{Host: host, Port: 443}))
	}
	secretFor := func(host plan.Host, port uint16, tls bool) string {
		req := gateway.Request{Target: gateway.Target{Host: host, Port: port}, Method: "GET", Path: "/", TLS: tls}
		return strings.Join(must(gateway.OpRequest.Call(t.Context(), client, req)).Secrets, "")
	}
	for _, host := range []plan.Host{"c.test", "no.b.test", "NO.b.test", "c.test\x00.b.test", ""} {
		if route := dial(host); route.Refusal == "" || len(route.Addrs) > 0 {
			t.Errorf("%q got %+v", host, route)
		}
	}
	equal(t, "lookups and permits", len(s.resolver.names())+len(s.permitted), 0)
	equal(t, "route", fmt.Sprint(dial("yes.b.test").Addrs), "[127.0.0.1:443]")

	equal(t, "secrets", secretFor("yes.b.test", 443, true)+secretFor("a.test", 444, true)+secretFor("a.test", 443, false), "")
	equal(t, "secret", secretFor("a.test", 443, true), secret)
}

func TestReportsAreSanitised(t *testing.T) {
	s, client := impersonate(t, options{})
	must(gateway.OpDeny.Call(t.Context(), client, gateway.Denial{
		Target: gateway.Target{Host: "\x1b[2J"},
		Reason: gateway.Refusal("\x1b[2J\n\u202e" + strings.Repeat("é", 10_000)),
	}))
	e := s.recorded(anyEvent)[0]
	if e.Host != "" || !strings.HasPrefix(e.Reason, "?[2J??é") || len(e.Reason) > maxReason || !e.Truncated {
		t.Fatalf("recorded %+v", e)
	}
}

func TestOnlyCertificatesReachTheGateway(t *testing.T) {
	key := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: []byte("key")})
	t.Setenv("SSL_CERT_FILE", os.DevNull)
	_, client := impersonate(t, options{configure: func(c *handlerConfig) { c.UpstreamCA = slices.Concat(key, c.UpstreamCA) }})
	_, stream, err := gateway.OpRoots.Open(t.Context(), client, wire.None{})
	equal(t, "error", err, nil)
	equal(t, "roots", string(must(io.ReadAll(stream.Reader(wire.Stdout)))), string(upstreamCert().pem))
}

func TestServeFailsClearly(t *testing.T) {
	for want, cfg := range map[string]handlerConfig{
		"ended before it was ready": {},
		"holds no certificate":      {UpstreamCA: []byte("text")},
	} {
		near, far := net.Pipe()
		_ = far.Close()
		if _, err := serve(t.Context(), near, cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// No packet is sent: these addresses are not the test's.
func TestVet(t *testing.T) {
	o := allow("a.test")
	o.publicOnly = true
	s := must(newGatewayHandler(handlerConfig{Access: newLiveAccess(plan.Access{}), Plan: o.plan(t), Forbidden: []netip.AddrPort{
		netip.MustParseAddrPort("203.0.113.9:8200"), netip.MustParseAddrPort("0.0.0.0:4646"),
	}}))
	own := []netip.Addr{netip.MustParseAddr("203.0.113.1")}
	for endpoint, want := range map[string]string{
		"203.0.113.9:443":    "<nil>",
		"203.0.113.9:4646":   "<nil>",
		"203.0.113.9:8200":   "Vault or Nomad",
		"203.0.113.1:4646":   "Vault or Nomad",
		"0.0.0.0:4646":       "Vault or Nomad",
		"203.0.113.1:443":    "the host itself",
		"169.254.169.254:80": "link-local",
	} {
		addr := netip.MustParseAddrPort(endpoint)
		if err := s.checkAddress(gateway.Target{Host: "a.test", Port: addr.Port()}, addr.Addr(), own); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %s", endpoint, err, want)
		}
	}
}

func TestDialOrder(t *testing.T) {
	var addrs []netip.Addr
	for i := range 10 {
		addrs = append(addrs, netip.MustParseAddr(fmt.Sprint("::", i+1)))
	}
	addrs = append(addrs, netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.2"))
	equal(t, "order", fmt.Sprint(dialOrder(addrs, 1)), "[[::1]:1 127.0.0.1:1 [::2]:1 127.0.0.2:1 [::3]:1 [::4]:1 [::5]:1 [::6]:1]")
}

func TestOwnAddressesIncludeTheAllocations(t *testing.T) {
	testenv.NeedRoot(t)
	var network *os.File
	err := thread.Do(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		network, err = os.Open("/proc/thread-self/ns/net")
		if err != nil {
			return err
		}
		return netlink.AddrAdd(must(netlink.LinkByName("lo")), must(netlink.ParseAddr("203.0.113.77/32")))
	})
	equal(t, "error", err, nil)
	defer network.Close()

	inside, outside := netip.MustParseAddr("203.0.113.77"), netip.MustParseAddr("127.0.0.1")
	own := must((&gatewayHandler{handlerConfig: handlerConfig{Network: network}}).ownAddrs())
	equal(t, "both namespaces count", slices.Contains(own, inside) && slices.Contains(own, outside), true)
	equal(t, "another namespace counts", slices.Contains(must(new(gatewayHandler).ownAddrs()), inside), false)
}
