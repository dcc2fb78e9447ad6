package vault

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/hashicorp/vault/api"
)

// Check reports whether a task's client with this configuration would reach a Vault
// that can serve it. It sends no token. The error gives the cause and the fix.
func Check(ctx context.Context, config Config) error {
	config.Identity = new(Identity) // as for a task, the VAULT_* variables do not count
	config.Namespace = ""           // only the root namespace has sys/health
	client, err := newClient(config)
	if err != nil {
		return err
	}
	client.SetMaxRetries(0)
	health, err := client.Sys().HealthWithContext(ctx)
	switch {
	case err != nil && needsTLS(ctx, client):
		return fmt.Errorf("the server at %s uses TLS; write the address with https://", config.Address)
	case err != nil:
		return explainCheck(config, err)
	case health.ServerTimeUTC == 0:
		return notVault(config.Address)
	case !health.Initialized:
		return fmt.Errorf("the Vault at %s is not initialised; run `vault operator init`", config.Address)
	case health.Sealed:
		return fmt.Errorf("the Vault at %s is sealed; run `vault operator unseal`", config.Address)
	}
	return nil
}

// needsTLS reports whether the client's address is http, and its server offers a certificate.
// The server's own complaint is often lost, since it resets the connection. It changes the client.
func needsTLS(ctx context.Context, client *api.Client) bool {
	rest, plain := strings.CutPrefix(client.Address(), "http://")
	if !plain {
		return false
	}
	if err := client.SetAddress("https://" + rest); err != nil {
		return false
	}
	_, err := client.Sys().HealthWithContext(ctx)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	return err == nil || untrusted
}

func notVault(address string) error {
	return fmt.Errorf("what answers at %s is not Vault; check the host and the port, which is usually 8200, and give no path", address)
}

func explainCheck(config Config, err error) error {
	address := config.Address
	if wrong, ok := errors.AsType[x509.HostnameError](err); ok {
		names := slices.Clone(wrong.Certificate.DNSNames)
		for _, ip := range wrong.Certificate.IPAddresses {
			names = append(names, ip.String())
		}
		return fmt.Errorf("the certificate at %s is for %q, not for %s; use one of those names in the address", address, names, wrong.Host)
	}
	if unknown, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return fmt.Errorf("the certificate at %s is not signed by an authority in %s; give the certificate of its issuer, %q, as Vault's CA",
			address, cmp.Or(config.CACert, "the system's roots"), unknown.Cert.Issuer)
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok {
		return fmt.Errorf("the certificate at %s is not valid (%w); renew it, or correct this machine's clock", address, invalid)
	}
	response, answered := errors.AsType[*api.ResponseError](err)
	_, unreachable := errors.AsType[*url.Error](err)
	switch {
	case errors.Is(err, http.ErrSchemeMismatch):
		return fmt.Errorf("the server at %s does not use TLS; turn it on in Vault's listener, or write the address with http://", address)
	case answered && response.StatusCode >= http.StatusInternalServerError:
		return fmt.Errorf("the server at %s answered %d; if it is a load balancer, check the Vault behind it", address, response.StatusCode)
	case unreachable, errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return fmt.Errorf("%w; check that Vault runs at %s, and that this machine may connect to it", sanitize(err), address)
	}
	return notVault(address)
}
