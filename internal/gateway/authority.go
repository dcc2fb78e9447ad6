package gateway

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"sync"
	"time"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxLeaves is how many certificates are kept for reuse.
const maxLeaves = 128

// An authority is the sandbox's CA. Only that sandbox and its clones trust it. Its key
// leaves this process only for a snapshot of the sandbox's memory. It is the gateway's SSH host key too.
type authority struct {
	cert         *x509.Certificate
	key, leafKey *ecdsa.PrivateKey

	mu     sync.Mutex
	leaves map[plan.Host]*tls.Certificate
}

func newAuthority(key *ecdsa.PrivateKey) (a *authority, err error) {
	a = &authority{key: key, leaves: map[plan.Host]*tls.Certificate{}}
	a.leafKey, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	// Strict verifiers want a key usage, basic constraints and key identifiers.
	// Package x509 supplies the last, and the serial numbers.
	template := &x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"Paddock"}, CommonName: "Paddock sandbox CA " + rand.Text()[:8]},
		NotBefore:             time.Now().AddDate(-1, 0, 0), // a guest's clock may be far behind
		NotAfter:              time.Now().AddDate(10, 0, 0),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
		MaxPathLenZero:        true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, a.key.Public(), a.key)
	if err != nil {
		return nil, err
	}
	a.cert, err = x509.ParseCertificate(der)
	return a, err
}

// leaf returns a server certificate for host.
func (a *authority) leaf(host plan.Host) (*tls.Certificate, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if leaf, ok := a.leaves[host]; ok {
		return leaf, nil
	}
	template := &x509.Certificate{
		// A common name has no room for a long host name, and clients ignore it.
		Subject:               pkix.Name{Organization: []string{"Paddock"}, CommonName: "Paddock gateway"},
		NotBefore:             a.cert.NotBefore,
		NotAfter:              a.cert.NotAfter,
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}
	if addr, ok := host.Addr(); ok {
		template.IPAddresses = []net.IP{addr.AsSlice()}
	} else {
		template.DNSNames = []string{string(host)}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, a.cert, a.leafKey.Public(), a.key)
	if err != nil {
		return nil, err
	}
	if len(a.leaves) == maxLeaves {
		clear(a.leaves)
	}
	a.leaves[host] = &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: a.leafKey}
	return a.leaves[host], nil
}

// fetchRoots gets the CAs that upstreams are verified against.
func (g *gateway) fetchRoots(ctx context.Context) (*x509.CertPool, error) {
	pem, err := fetch(ctx, g.supervisor, proto.OpRoots)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(pem) // with none, every upstream fails verification
	return roots, nil
}
