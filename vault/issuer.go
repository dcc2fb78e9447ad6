package vault

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"
	"unicode"

	"golang.org/x/net/http/httpproxy"

	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
)

const (
	// issuerTimeout bounds one call to an issuer of tokens.
	issuerTimeout = 20 * time.Second
	// maxIssuerReply bounds its answer, as x/oauth2 does.
	maxIssuerReply = 1 << 20
)

// Outbound says how this host reaches servers other than Vault, such as the issuers of tokens.
type Outbound struct {
	// CA is a PEM file of authorities to trust besides the system's.
	CA string `json:"ca,omitempty"`
	// Proxy is an HTTP proxy for all hosts but those in NoProxy.
	Proxy   string   `json:"proxy,omitempty"`
	NoProxy []string `json:"no_proxy,omitempty"`
}

// Roots returns the authorities to trust: those in the file only, unless that is "".
func (o Outbound) Roots(only string) (*x509.CertPool, error) {
	roots, file := x509.NewCertPool(), only
	if only == "" {
		roots.AppendCertsFromPEM(pemcert.System())
		file = o.CA
	}
	if file == "" {
		return roots, nil
	}
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, fmt.Errorf("read the trusted CAs: %w", err)
	}
	if !roots.AppendCertsFromPEM(pemcert.Only(text)) {
		return nil, fmt.Errorf("%s holds no PEM certificate", file)
	}
	return roots, nil
}

// ProxyFor returns the proxy through which a host and port are reached, or nil.
func (o Outbound) ProxyFor(hostPort string) (*url.URL, error) {
	config := httpproxy.Config{HTTPSProxy: o.Proxy, NoProxy: strings.Join(o.NoProxy, ",")}
	return config.ProxyFunc()(&url.URL{Scheme: "https", Host: hostPort})
}

// Client returns a client for requests that carry a secret. It follows no redirect, and
// keeps no connection, on which net/http might repeat a request.
func (o Outbound) Client(config *tls.Config) *http.Client {
	return &http.Client{
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			Proxy:           func(r *http.Request) (*url.URL, error) { return o.ProxyFor(r.URL.Host) },
			TLSClientConfig: config, DisableKeepAlives: true, MaxResponseHeaderBytes: int64(maxSize),
		},
	}
}

// callIssuer runs an exchange that is not abandoned when ctx ends, or it could issue a token that we never hear of.
func (o Outbound) callIssuer(ctx context.Context, call func(context.Context, *http.Client) error) error {
	roots, err := o.Roots("")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), issuerTimeout)
	defer cancel()
	return call(ctx, o.Client(&tls.Config{RootCAs: roots}))
}

// An issuerDown is a failure of an issuer that says nothing about the secret.
type issuerDown struct{ error }

func isIssuerDown(err error) bool {
	_, down := errors.AsType[issuerDown](err)
	return down
}

// issuerRefusal describes an issuer's error status. Its words may repeat what it was sent, which sent lists.
func issuerRefusal(status int, words string, sent ...string) error {
	err := fmt.Errorf("the issuer answered %d %s", status, http.StatusText(status))
	if words = issuerWords(words, sent); words != "" {
		err = fmt.Errorf("%w: %s", err, words)
	}
	if status == http.StatusTooManyRequests || status >= http.StatusInternalServerError {
		return issuerDown{err}
	}
	return err
}

// issuerWords returns an issuer's explanation as one short line, or "" if that has a part of a secret in it.
func issuerWords(text string, sent []string) string {
	const part = 8
	text = fmt.Sprintf("%.200s", strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }), " "))
	for _, secret := range sent {
		for i := 0; secret != "" && i <= max(0, len(secret)-part); i++ {
			if strings.Contains(text, secret[i:min(i+part, len(secret))]) {
				return ""
			}
		}
	}
	return text
}

// issuerFailure describes a call that got no usable answer. A parser's complaint can quote the answer, and so is left out.
func issuerFailure(err error) error {
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	dial, broken := errors.AsType[*net.OpError](err)
	switch {
	case unverified:
		return fmt.Errorf("%w; the operator can trust a private CA with upstream_ca or --upstream-ca", errors.Unwrap(err))
	case broken:
		return issuerDown{fmt.Errorf("cannot reach the issuer: %w", dial)}
	case errors.Is(err, context.DeadlineExceeded):
		return issuerDown{fmt.Errorf("the issuer did not answer within %s", issuerTimeout)}
	}
	return issuerDown{errors.New("the issuer's answer is not a token, or is cut short or over 1 MiB")}
}
