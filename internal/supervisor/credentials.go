package supervisor

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/vault"
)

// openBroker makes sure that the plan's secrets can be had, and returns the means
// to get them.
func (s *supervisor) openBroker(ctx context.Context) (func(context.Context, string) (string, error), error) {
	broker, err := vault.Open(ctx, s.Vault, s.Plan.VaultRole, s.Plan.Credentials, func(e vault.TokenEvent) {
		if e.Revoked {
			s.recordToken(e.Accessor, "revoked this Vault token")
		} else {
			s.recordToken(e.Accessor, "logged in to Vault as role "+s.Plan.VaultRole)
		}
	}, s.announceOutage)
	if err != nil {
		return nil, err
	}
	s.undo = append(s.undo, func() {
		ctx, cancel := context.WithTimeout(context.Background(), cleanUpTimeout)
		defer cancel()
		if err := broker.Close(ctx); err != nil {
			s.recordToken(broker.Accessor(), "could not "+err.Error())
			s.result.Note("could not " + err.Error())
		}
	})
	return func(ctx context.Context, name string) (string, error) {
		secret, err := broker.Secret(ctx, name)
		return secret.Reveal(), err
	}, nil
}

// announceOutage says that the start waits for Vault, and lets the starter go on. Only
// then does it read notices, and only then can Nomad stop the task.
func (s *supervisor) announceOutage(err error) {
	s.notices.add(printable.String(fmt.Sprintf("waiting up to %s for Vault: %v", vault.StartTimeout, err)))
	close(s.delayed)
}

// recordToken names a token as Vault's own audit log does, so that the two can be joined.
func (s *supervisor) recordToken(accessor, what string) {
	s.log.Add(record.Event{Type: record.TypeCredential, Source: record.Host, Accessor: accessor, Reason: what})
}

// vaultAddresses returns where Vault listens, as far as that can be found out. A
// Vault agent counts, since it may add its own token to whatever it is sent.
func (s *supervisor) vaultAddresses(ctx context.Context) []netip.AddrPort {
	server := cmp.Or(s.Vault.Address, os.Getenv("VAULT_ADDR"))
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
