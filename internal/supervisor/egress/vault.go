package egress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/vault"
)

func (s *Service) secret(ctx context.Context, credential string) (string, error) {
	if slices.Contains(s.Access().Withheld(), credential) {
		return "", errors.New("an operator has taken it away from the task")
	}
	secret, err := s.broker.Secret(ctx, credential)
	return secret.Reveal(), err
}

func (s *Service) closeBroker() error {
	ctx, cancel := context.WithTimeout(context.Background(), sandbox.RevokeTimeout)
	defer cancel()
	if err := s.broker.Close(ctx); err != nil {
		err = fmt.Errorf("could not %w", err)
		s.logToken(s.broker.Accessor(), err.Error())
		return err
	}
	return nil
}

func (s *Service) logTokenEvent(e vault.TokenEvent) {
	switch {
	case e.Credential != "":
		s.config.LogEvent(record.Event{Type: record.TypeCredential, Source: record.Host, Credential: e.Credential, Reason: e.What})
	case e.Revoked:
		s.logToken(e.Accessor, "revoked this Vault token")
	default:
		s.logToken(e.Accessor, "logged in to Vault as role "+s.config.Plan.VaultRole)
	}
}

// logToken names a token as Vault's own audit log does, so that the two can be joined.
func (s *Service) logToken(accessor, what string) {
	s.config.LogEvent(record.Event{Type: record.TypeCredential, Source: record.Host, Accessor: accessor, Reason: what})
}

// vaultAddresses returns where Vault listens, as far as that can be found out. A
// Vault agent counts, since it may add its own token to whatever it is sent.
func vaultAddresses(ctx context.Context, configuredURL string) []netip.AddrPort {
	server := cmp.Or(configuredURL, os.Getenv("VAULT_ADDR"))
	return append(addressesOf(ctx, server), addressesOf(ctx, os.Getenv("VAULT_AGENT_ADDR"))...)
}

func addressesOf(ctx context.Context, rawURL string) (addresses []netip.AddrPort) {
	address, err := url.Parse(rawURL)
	if err != nil || address.Host == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", cmp.Or(address.Port(), address.Scheme))
	if err != nil {
		return nil
	}
	// A name that does not resolve for us does not for the workload either.
	addrs, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", address.Hostname())
	for _, addr := range addrs {
		addresses = append(addresses, netip.AddrPortFrom(addr.Unmap(), uint16(port)))
	}
	return addresses
}
