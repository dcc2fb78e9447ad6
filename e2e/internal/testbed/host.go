package testbed

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// A Network is a place for hosts: the range that their addresses come from.
type Network string

const (
	// Local addresses are on the testbed's loopback device. To a sandbox they are
	// the machine's own, so a policy must list the range as private.
	Local Network = "10.99.0.0/16"
	// Internet addresses look public. They are in a second namespace, at the far
	// end of a veth pair that leads nowhere else.
	Internet Network = "11.99.0.0/16"
)

// internetVeth names both ends of the veth pair that leads to the Internet.
const internetVeth = "testbed0"

// addr returns the network's nth address.
func (n Network) addr(nth uint32) netip.Addr {
	b := netip.MustParsePrefix(string(n)).Addr().As4()
	b[2], b[3] = byte(nth>>8), byte(nth)
	return netip.AddrFrom4(b)
}

// internet makes the second namespace when it is first needed.
var internet = sync.OnceValues(func() (ns *os.File, err error) {
	err = thread.Do(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		ns, err = os.Open("/proc/thread-self/ns/net")
		if err != nil {
			return err
		}
		veth := netlink.NewVeth(netlink.NewLinkAttrs())
		veth.Name, veth.PeerName, veth.PeerNamespace = internetVeth, internetVeth, netlink.NsPid(os.Getpid())
		if err := netlink.LinkAdd(veth); err != nil {
			return err
		}
		return linkUp(internetVeth, Internet.addr(2).String()+"/16")
	})
	if err != nil {
		return nil, fmt.Errorf("make the testbed's internet: %w", err)
	}
	return ns, linkUp(internetVeth, Internet.addr(1).String()+"/16")
})

// hostCount numbers the hosts, so that no address is used twice.
var hostCount atomic.Uint32

// A Host is a name with an address of its own, on which any port can be served.
type Host struct {
	Name string
	Addr netip.Addr

	ns          *os.File // nil for the testbed's own
	connections atomic.Int64

	mu      sync.Mutex
	closers []io.Closer
}

// AddHost makes name resolve to a new address in the network, until the host is closed.
func (n Network) AddHost(name string) (_ *Host, err error) {
	if !entered {
		return nil, errNotEntered
	}
	h := &Host{Name: name, Addr: n.addr(2 + hostCount.Add(1))}
	device := "lo"
	if n == Internet {
		device = internetVeth
		h.ns, err = internet()
		if err != nil {
			return nil, err
		}
	}
	if err := thread.InNetwork(h.ns, func() error { return linkUp(device, h.Addr.String()+"/32") }); err != nil {
		return nil, err
	}
	if _, taken := zone.LoadOrStore(dns.CanonicalName(name), h.Addr); taken {
		return nil, fmt.Errorf("the testbed already has a host named %s", name)
	}
	return h, nil
}

// Do runs f in the host's network namespace.
func (h *Host) Do(f func() error) error { return thread.InNetwork(h.ns, f) }

// Listen accepts TCP connections on a port until the host is closed.
func (h *Host) Listen(port uint16) (net.Listener, error) {
	var l net.Listener
	err := thread.InNetwork(h.ns, func() (err error) {
		l, err = net.Listen("tcp", netip.AddrPortFrom(h.Addr, port).String())
		return err
	})
	if err != nil {
		return nil, err
	}
	h.own(l)
	return countingListener{l, &h.connections}, nil
}

// ServeHTTP serves plain HTTP on a port, in the background.
func (h *Host) ServeHTTP(port uint16, handler http.Handler) error {
	return h.serve(port, handler, (*http.Server).Serve)
}

// ServeHTTPS serves HTTP/1.1 and HTTP/2 on a port, in the background, with a
// certificate from the authority in [CAFile].
func (h *Host) ServeHTTPS(port uint16, handler http.Handler) error {
	cert, err := issue(&x509.Certificate{
		Subject:     pkix.Name{CommonName: h.Name},
		DNSNames:    []string{h.Name},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	})
	if err != nil {
		return err
	}
	return h.serve(port, handler, func(s *http.Server, l net.Listener) error {
		s.TLSConfig = &tls.Config{Certificates: []tls.Certificate{cert}}
		s.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerConnection: UploadWindow, MaxReceiveBufferPerStream: UploadWindow}
		return s.ServeTLS(l, "", "")
	})
}

// UploadWindow is how much of an HTTP/2 request a host takes before its handler reads any.
const UploadWindow = 2 << 20

func (h *Host) serve(port uint16, handler http.Handler, run func(*http.Server, net.Listener) error) error {
	l, err := h.Listen(port)
	if err != nil {
		return err
	}
	// Tests break handshakes on purpose, so the server's complaints are noise.
	server := &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0)}
	h.own(server)
	go run(server, l) //nolint:errcheck // ends when the host is closed
	return nil
}

// Connections returns how many connections the host has accepted, on all ports.
func (h *Host) Connections() int { return int(h.connections.Load()) }

// Close stops the host's servers and frees its name.
func (h *Host) Close() {
	zone.CompareAndDelete(dns.CanonicalName(h.Name), h.Addr)
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range h.closers {
		c.Close()
	}
	h.closers = nil
}

func (h *Host) own(c io.Closer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closers = append(h.closers, c)
}

type countingListener struct {
	net.Listener
	count *atomic.Int64
}

func (l countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.count.Add(1)
	}
	return conn, err
}
