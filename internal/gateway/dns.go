package gateway

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/subnet"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxQuery is far more than a question and its options take.
	maxQuery = 4096
	// nameTTL is in seconds. Any value would be true, as addresses never change.
	nameTTL = 3600
	// queryTimeout is how long a connection to the name server may be idle.
	queryTimeout = 30 * time.Second
)

// A nameTable gives each name a permanent address of its own. The address
// grants nothing: it only lets the gateway know which name a connection is for.
type nameTable struct {
	reportFull sync.Once

	mu    sync.Mutex
	hosts []plan.Host // hosts[i] has the address subnet.Names + 1 + i
	addrs map[plan.Host]netip.Addr
}

// addr returns the address of host, or false if the table has no room for it.
func (t *nameTable) addr(host plan.Host) (netip.Addr, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if addr, ok := t.addrs[host]; ok || len(t.hosts) == proto.MaxNames {
		return addr, ok
	}
	if t.addrs == nil {
		t.addrs = map[plan.Host]netip.Addr{}
	}
	t.hosts = append(t.hosts, host)
	octets := subnet.Names.Addr().As4()
	binary.BigEndian.PutUint16(octets[2:], uint16(len(t.hosts)))
	t.addrs[host] = netip.AddrFrom4(octets)
	return t.addrs[host], true
}

// host returns the name that addr was given to.
func (t *nameTable) host(addr netip.Addr) (host plan.Host, ok bool) {
	if !subnet.Names.Contains(addr) {
		return host, false
	}
	i := int(binary.BigEndian.Uint16(addr.AsSlice()[2:])) - 1
	t.mu.Lock()
	defer t.mu.Unlock()
	if i < 0 || i >= len(t.hosts) {
		return host, false
	}
	return t.hosts[i], true
}

// answer returns the reply to a DNS message, or nil if it is not a valid query. It
// calls full with each name that found no room.
func (t *nameTable) answer(packet []byte, full func(plan.Host)) []byte {
	var query dns.Msg
	if err := query.Unpack(packet); err != nil || query.Response {
		return nil
	}
	reply := new(dns.Msg).SetReply(&query)
	reply.RecursionAvailable = true
	reply.Compress = true // which fits the longest name in a plain datagram
	switch {
	case query.Opcode != dns.OpcodeQuery:
		reply.Rcode = dns.RcodeNotImplemented
	case len(query.Question) != 1:
		reply.Rcode = dns.RcodeFormatError
	case query.Question[0].Qtype == dns.TypeA && query.Question[0].Qclass == dns.ClassINET:
		reply.Answer, reply.Rcode = t.lookup(query.Question[0].Name, full)
	}
	if query.IsEdns0() != nil {
		reply.SetEdns0(maxQuery, false)
	}
	packet, err := reply.Pack()
	if err != nil {
		return nil
	}
	return packet
}

func (t *nameTable) lookup(name string, full func(plan.Host)) (answer []dns.RR, rcode int) {
	host, err := plan.ParseHost(name)
	if _, literal := host.Addr(); err != nil || literal {
		return nil, dns.RcodeNameError
	}
	addr, ok := t.addr(host)
	if !ok {
		full(host)
		return nil, dns.RcodeServerFailure
	}
	header := dns.RR_Header{Name: name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: nameTTL}
	return []dns.RR{&dns.A{Hdr: header, A: addr.AsSlice()}}, dns.RcodeSuccess
}

func (g *gateway) answer(ctx context.Context, query []byte) []byte {
	g.reportLookup(ctx, query)
	return g.names.answer(query, func(host plan.Host) {
		g.names.reportFull.Do(func() {
			_ = g.deny(ctx, proto.Target{Host: host, Port: 53}, plan.DenyGatewayLimit, "the sandbox has looked up %d names, which is the limit; no other name will resolve, so split the work into several tasks", proto.MaxNames)
		})
	})
}

func (g *gateway) serveDatagrams(ctx context.Context, conn net.PacketConn) error {
	buf := make([]byte, maxQuery)
	for {
		n, from, err := conn.ReadFrom(buf)
		if errors.Is(err, net.ErrClosed) {
			return err
		}
		if err != nil {
			continue // the error concerns only this datagram
		}
		if reply := g.answer(ctx, buf[:n]); reply != nil {
			_, _ = conn.WriteTo(reply, from) // the client asks again
		}
	}
}

// serveQueries speaks DNS over TCP.
func (g *gateway) serveQueries(ctx context.Context, stream net.Conn) {
	conn, buf := dns.Conn{Conn: stream}, make([]byte, maxQuery)
	for {
		_ = conn.SetDeadline(time.Now().Add(queryTimeout))
		n, err := conn.Read(buf)
		if err != nil {
			return
		}
		reply := g.answer(ctx, buf[:n])
		if reply == nil {
			return
		}
		if _, err := conn.Write(reply); err != nil {
			return
		}
	}
}
