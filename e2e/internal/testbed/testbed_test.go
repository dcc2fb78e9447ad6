package testbed

import (
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
)

func TestMain(m *testing.M) { Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestHostsServeUnderTheirNames(t *testing.T) {
	hello := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.Host) })
	for name, network := range map[string]Network{"near.test": Local, "far.test": Internet} {
		t.Run(name, func(t *testing.T) {
			h := network.Host(t, name)
			must(t, h.ServeHTTP(80, hello))
			must(t, h.ServeHTTPS(443, hello))
			for _, scheme := range []string{"http", "https"} {
				reply, err := Client().Get(scheme + "://" + name)
				must(t, err)
				body, err := io.ReadAll(reply.Body)
				must(t, errors.Join(err, reply.Body.Close()))
				if string(body) != name {
					t.Errorf("%s answered %q", scheme, body)
				}
			}
			if got := h.Connections(); got != 2 {
				t.Errorf("counted %d connections, want 2", got)
			}

			addrs, err := net.InterfaceAddrs()
			must(t, err)
			own := slices.ContainsFunc(addrs, func(a net.Addr) bool { return a.String() == h.Addr.String()+"/32" })
			if own != (network == Local) {
				t.Errorf("%s is the testbed's own address: %t", h.Addr, own)
			}

			h.Close()
			var lookup *net.DNSError
			if _, err := net.LookupHost(name); !errors.As(err, &lookup) || !lookup.IsNotFound {
				t.Errorf("looking up a closed host: %v, want not found", err)
			}
		})
	}
}

func TestTheOnlyRouteLeadsToItsOwnInternet(t *testing.T) {
	Internet.Host(t, "far.test")
	routes, err := netlink.RouteList(nil, netlink.FAMILY_V4)
	must(t, err)
	if len(routes) != 1 || routes[0].Dst.String() != string(Internet) {
		t.Errorf("routes: %v", routes)
	}
}
