package egress

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
)

// A hostResolver is the host's name server. Unless told otherwise, it knows every
// name as 127.0.0.1.
type hostResolver struct {
	client *net.Resolver

	mu      sync.Mutex
	records map[string][]string
	asked   []string
}

func newHostResolver(t testing.TB) *hostResolver {
	r := &hostResolver{records: map[string][]string{}}
	conn := must(net.ListenPacket("udp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = conn.Close() })
	go func() { _ = dns.ActivateAndServe(nil, conn, r) }()
	r.client = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("udp", conn.LocalAddr().String())
	}}
	return r
}

// set gives a name records such as "A 127.0.0.2", or none.
func (r *hostResolver) set(name string, records ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.records[name+"."] = records
}

func (r *hostResolver) names() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Compact(slices.Sorted(slices.Values(r.asked)))
}

func (r *hostResolver) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	r.mu.Lock()
	defer r.mu.Unlock()
	reply, q := new(dns.Msg).SetReply(query), query.Question[0]
	reply.RecursionAvailable = true
	r.asked = append(r.asked, q.Name)
	for names := []string{q.Name}; len(names) > 0; names = names[1:] {
		records, ok := r.records[names[0]]
		if !ok {
			records = []string{"A 127.0.0.1"}
		}
		for _, text := range records {
			rr := must(dns.NewRR(names[0] + " 1 " + text))
			if alias, ok := rr.(*dns.CNAME); ok {
				names = append(names, alias.Target)
			} else if rr.Header().Rrtype != q.Qtype {
				continue
			}
			reply.Answer = append(reply.Answer, rr)
		}
	}
	_ = w.WriteMsg(reply)
}

type certificate struct {
	tls.Certificate
	pem []byte
}

// upstreamCert is self-signed, for a.test, b.test and the stand-ins for Bedrock and api.github.com.
var upstreamCert = sync.OnceValue(func() certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{DNSNames: []string{"a.test", "b.test", "bedrock-runtime.eu-west-1.test", "api.github.com"}, NotAfter: time.Now().Add(24 * time.Hour)}
	der := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	return certificate{
		tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key},
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}),
	}
})

// An upstream is a server that counts what reaches it.
type upstream struct {
	net.Listener
	conns, requests atomic.Int32
}

func listen(t testing.TB, addr string) *upstream {
	u := &upstream{Listener: must(net.Listen("tcp", addr))}
	t.Cleanup(func() { _ = u.Close() })
	return u
}

func (u *upstream) Accept() (net.Conn, error) {
	conn, err := u.Listener.Accept()
	if err == nil {
		u.conns.Add(1)
	}
	return conn, err
}

func (u *upstream) port() uint16 { return u.Addr().(*net.TCPAddr).AddrPort().Port() }

// as returns the server's port under a name.
func (u *upstream) as(name string) string { return fmt.Sprintf("%s:%d", name, u.port()) }

func (u *upstream) serve(handle func(net.Conn)) *upstream {
	go func() {
		for {
			conn, err := u.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return u
}

func serveTCP(t testing.TB, handle func(net.Conn)) *upstream {
	return listen(t, "127.0.0.1:0").serve(handle)
}

func echo(conn net.Conn) { _, _ = io.Copy(conn, conn) }

// serveWeb serves a scheme, with HTTP up to the given version.
func serveWeb(t testing.TB, scheme string, version int, handler http.HandlerFunc) *upstream {
	u := listen(t, "127.0.0.1:0")
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(version == 2)
	protocols.SetUnencryptedHTTP2(version == 2)
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			u.requests.Add(1)
			handler(w, r)
		}),
		Protocols: &protocols,
		ErrorLog:  log.New(io.Discard, "", 0),
	}
	t.Cleanup(func() { _ = server.Close() })
	if scheme == "http" {
		go func() { _ = server.Serve(u) }()
	} else {
		server.TLSConfig = serverTLS()
		go func() { _ = server.ServeTLS(u, "", "") }()
	}
	return u
}

func serverTLS() *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{upstreamCert().Certificate}}
}

// hello says which protocol it saw, and whether the secret came with it.
func hello(w http.ResponseWriter, r *http.Request) {
	who := "stranger"
	if slices.Equal(r.Header["Authorization"], []string{"Bearer " + secret}) {
		who = "friend"
	}
	fmt.Fprintf(w, "hello %s over %s", who, r.Proto)
}
