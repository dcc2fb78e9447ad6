package sandbox

import (
	"context"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/cancelkey"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/vault"
)

// RevokeTimeout is how long Vault has to revoke a sandbox's token and leases at the end.
const RevokeTimeout = 30 * time.Second

// VaultJournalPath returns the sandbox's [vault.Config.Journal].
func (d Dir) VaultJournalPath() string { return d.join("vault.json") }

// CancelKeysDir returns the directory for the keys of the sandbox's open database sessions.
func (d Dir) CancelKeysDir() string { return d.join("cancel-keys") }

// PendingRefreshesDir returns the host's [vault.Config.PendingDir].
func (h Host) PendingRefreshesDir() string { return h.path("refreshes") }

// Outbound returns how the host reaches servers for a sandbox, such as the issuers of its tokens.
func (h Host) Outbound() vault.Outbound {
	return vault.Outbound{CA: h.UpstreamCA, Proxy: h.UpstreamProxy, NoProxy: h.NoProxy}
}

// revokeAbandoned cancels the statements of a supervisor that died, and revokes what it had from Vault.
// The log may be nil.
func (d Dir) revokeAbandoned(ctx context.Context, log *record.Log, result *record.Result) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), RevokeTimeout)
	defer cancel()
	if err := cancelkey.CancelAll(ctx, d.CancelKeysDir()); err != nil {
		result.Note(err.Error())
	}
	err := vault.RevokeAbandoned(ctx, d.VaultJournalPath(), func(e vault.TokenEvent) {
		switch {
		case log == nil:
		case e.Credential != "":
			log.Add(record.Event{Type: record.TypeCredential, Source: record.Host, Credential: e.Credential, Reason: e.What})
		default:
			log.Add(record.Event{Type: record.TypeCredential, Source: record.Host, Accessor: e.Accessor, Reason: "revoked this Vault token"})
		}
	})
	if err != nil {
		result.Note(err.Error())
	}
}
