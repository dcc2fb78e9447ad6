package testbed

import (
	"net"
	"net/netip"
	"sync"

	"github.com/miekg/dns"
)

// nameServer is also what resolvers ask when /etc/resolv.conf is missing.
const nameServer = "127.0.0.1"

// zone maps each host's canonical name to its netip.Addr.
var zone sync.Map

// serveDNS answers from zone for as long as the process lives.
func serveDNS() error {
	conn, err := net.ListenPacket("udp", net.JoinHostPort(nameServer, "53"))
	if err != nil {
		return err
	}
	go dns.ActivateAndServe(nil, conn, dns.HandlerFunc(answer)) //nolint:errcheck // nothing closes conn
	return nil
}

func answer(w dns.ResponseWriter, query *dns.Msg) {
	reply := new(dns.Msg).SetReply(query)
	reply.Authoritative, reply.RecursionAvailable = true, true
	question := query.Question[0] // the server has refused any other count
	addr, known := zone.Load(dns.CanonicalName(question.Name))
	switch {
	case !known:
		reply.Rcode = dns.RcodeNameError
	case question.Qtype == dns.TypeA:
		reply.Answer = []dns.RR{&dns.A{
			Hdr: dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 1},
			A:   addr.(netip.Addr).AsSlice(),
		}}
	}
	_ = w.WriteMsg(reply) // the client asks again
}
