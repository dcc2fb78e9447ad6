package vault

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/vault/api"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A pkiSecret is a client certificate with its key, in PEM. The key is made here, so not even Vault
// sees it. Both are replaced when they are asked for in the last third of the certificate's life.
type pkiSecret struct {
	plan.Certificate
	credential string
	session    *session
	journal    *issuedJournal

	secret          Secret
	issued, expires time.Time
	// accessor is that of the token for which it was issued. If it has a lease, it is revoked with that.
	accessor string
}

func (p *pkiSecret) read(ctx context.Context) (Secret, error) {
	if p.accessor != orEmpty(p.session.accessor.Load()) {
		p.expires = time.Time{}
	}
	if isFresh(p.issued, p.expires) {
		return p.secret, nil
	}
	if err := p.issue(ctx); err != nil && (!IsOutage(err) || time.Until(p.expires) <= secretLifetime) {
		return Secret{}, fmt.Errorf("get a certificate from %s: %w", p.SignPath(), err)
	}
	return p.secret, nil
}

func (*pkiSecret) reject() {}

// end forgets the key, without which the certificate is of no use.
func (p *pkiSecret) end(context.Context) error {
	p.secret, p.expires = Secret{}, time.Time{}
	return nil
}

// request returns what the certificate is to say, which comes from the identity that Vault has verified.
func (p *pkiSecret) request() (*x509.CertificateRequest, error) {
	var request x509.CertificateRequest
	// The marks are filled in as in a path.
	name, err := p.session.expand(strings.ReplaceAll(p.CommonName, ".", "/"))
	if err != nil {
		return nil, err
	}
	if strings.Contains(name, ".") {
		return nil, fmt.Errorf("a job whose ID has a dot could pass for another in the common name %q: rename the job", p.CommonName)
	}
	request.Subject = pkix.Name{CommonName: strings.ReplaceAll(name, "/", ".")}
	if p.SPIFFEID == "" {
		return &request, nil
	}
	id, err := p.session.expand(p.SPIFFEID)
	if err != nil {
		return nil, err
	}
	uri, err := url.Parse(id)
	request.URIs = []*url.URL{uri}
	return &request, err
}

func (p *pkiSecret) issue(ctx context.Context) error {
	request, err := p.request()
	if err != nil {
		return err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, request, key)
	if err != nil {
		return err
	}
	// A role takes the names from the request or from these, as its admin chose.
	data := map[string]any{
		"csr": pemOf("CERTIFICATE REQUEST", csr), "ttl": p.TTL.String(), "common_name": request.Subject.CommonName, "exclude_cn_from_sans": true,
	}
	var id string
	if p.SPIFFEID != "" {
		id = request.URIs[0].String()
		data["uri_sans"] = id
	}
	var accessor string
	reply, err := p.session.call(ctx, func(vault *api.Logical) (*api.Secret, error) {
		accessor = orEmpty(p.session.accessor.Load())
		return vault.WriteWithContext(withIssuing(ctx), p.SignPath(), data)
	})
	switch {
	case hasStatus(err, http.StatusForbidden), hasStatus(err, http.StatusBadRequest), hasStatus(err, http.StatusNotFound):
		return fmt.Errorf("%w. The engine needs an issuer, and `paddock vault init` gives %s the rest", err, p.session.principal())
	case err != nil:
		return err
	case reply == nil:
		return errNotVault
	}

	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return err
	}
	bundle := chainOf(reply.Data) + pemOf("PRIVATE KEY", der)
	pair, err := tls.X509KeyPair([]byte(bundle), []byte(bundle))
	if err != nil {
		return errors.New("the reply has no certificate for the key that was sent")
	}
	leaf := pair.Leaf
	if leaf.Subject.CommonName != request.Subject.CommonName || fmt.Sprint(leaf.URIs) != fmt.Sprint(request.URIs) {
		return fmt.Errorf("its role gave the certificate other names than were asked for: %q and %q", leaf.Subject.CommonName, leaf.URIs)
	}
	p.secret, p.issued, p.expires, p.accessor = Secret{&bundle}, time.Now(), leaf.NotAfter, accessor
	p.journal.report(p.credential, fmt.Sprintf("got certificate %x for %s from %s, which lasts %s",
		leaf.SerialNumber, strings.TrimSpace(id+" "+leaf.Subject.CommonName), p.SignPath(), plan.FormatDuration(time.Until(leaf.NotAfter).Round(time.Second))))
	return nil
}

// keyPair returns a source that refuses anything but a current certificate and its key.
func keyPair(read func(context.Context) (Secret, error)) func(context.Context) (Secret, error) {
	return func(ctx context.Context) (Secret, error) {
		secret, err := read(ctx)
		if err != nil {
			return Secret{}, err
		}
		pair, err := tls.X509KeyPair([]byte(secret.Reveal()), []byte(secret.Reveal()))
		switch {
		case err != nil:
			return Secret{}, errors.New("it is not a certificate followed by its issuers and its private key, in PEM and with no passphrase")
		case time.Now().After(pair.Leaf.NotAfter):
			return Secret{}, fmt.Errorf("its certificate expired at %s: store a new one", pair.Leaf.NotAfter.Format(time.RFC3339))
		}
		return secret, nil
	}
}

func pemOf(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}

// chainOf returns the certificate in Vault's reply, followed by those of its issuers.
func chainOf(data map[string]any) string {
	issuers, _ := data["ca_chain"].([]any)
	var chain strings.Builder
	for _, certificate := range slices.Concat([]any{data["certificate"]}, issuers) {
		fmt.Fprintln(&chain, certificate)
	}
	return chain.String()
}

// pkiRole returns a role that signs a client certificate for nothing but the names that
// the caller's own identity gives. So Vault, and not only Paddock, keeps jobs apart.
func pkiRole(c plan.Certificate) map[string]any {
	names := func(template string) []string {
		if template == "" {
			return []string{}
		}
		return []string{templated(template)}
	}
	return map[string]any{
		"allowed_uri_sans": names(c.SPIFFEID), "allowed_uri_sans_template": true,
		"allowed_domains": names(c.CommonName), "allowed_domains_template": true, "allow_bare_domains": true,
		"require_cn": c.CommonName != "", "enforce_hostnames": false,
		"allow_localhost": false, "allow_ip_sans": false, "allow_wildcard_certificates": false,
		"server_flag": false, "client_flag": true, "key_type": "ec", "key_bits": 256, "key_usage": []string{"DigitalSignature"},
		"basic_constraints_valid_for_non_ca": true, "no_store": true,
		"ttl": c.TTL.String(), "max_ttl": c.TTL.String(),
	}
}
