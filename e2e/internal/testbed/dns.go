package testbed

import (
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"
)

// nameServer is also what resolvers ask when /etc/resolv.conf is missing.
const nameServer = "127.0.0.1"

var (
	// zone maps each host's canonical name to its netip.Addr, and each name given
	// to Answer to its function.
	zone sync.Map
	// queries counts the questions that the name server has been asked.
	queries atomic.Int64
)

// Answer has the name server reply to each question about name with the records
// that answer returns for its type, for the length of a test.
func Answer(t testing.TB, name string, answer func(qtype uint16) []dns.RR) {
	zone.Store(dns.CanonicalName(name), answer)
	t.Cleanup(func() { zone.Delete(dns.CanonicalName(name)) })
}

// Queries returns how many questions the name server has been asked so far.
func Queries() int { return int(queries.Load()) }

// serveDNS answers from zone for as long as the process lives.
func serveDNS() error {
	address := net.JoinHostPort(nameServer, "53")
	conn, udpErr := net.ListenPacket("udp", address)
	listener, tcpErr := net.Listen("tcp", address)
	if err := errors.Join(udpErr, tcpErr); err != nil {
		return err
	}
	go dns.ActivateAndServe(nil, conn, dns.HandlerFunc(answer))     //nolint:errcheck // nothing closes conn
	go dns.ActivateAndServe(listener, nil, dns.HandlerFunc(answer)) //nolint:errcheck // nor listener
	return nil
}

func answer(w dns.ResponseWriter, query *dns.Msg) {
	queries.Add(1)
	reply := new(dns.Msg).SetReply(query)
	reply.Authoritative, reply.RecursionAvailable = true, true
	question := query.Question[0] // the server has refused any other count
	switch entry, _ := zone.Load(dns.CanonicalName(question.Name)); entry := entry.(type) {
	case func(uint16) []dns.RR:
		reply.Answer = entry(question.Qtype)
	case netip.Addr:
		if question.Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{
				Hdr: dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 1},
				A:   entry.AsSlice(),
			}}
		}
	default:
		reply.Rcode = dns.RcodeNameError
	}
	if w.LocalAddr().Network() == "udp" {
		reply.Truncate(dns.MinMsgSize)
	}
	_ = w.WriteMsg(reply) // the client asks again
}
