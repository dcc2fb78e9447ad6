package vault

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/hashicorp/vault/api"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/keyring"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

const journalVersion = 1

// A journal says what a broker has yet to revoke, in case its process is killed. The file has
// no secret. The tokens are in the kernel's keyring, under a name made of the file's path.
type journal struct {
	Version int    `json:"version"`
	Config  Config `json:"config"`
	// Leases are those issued to the caller's token. A task's own token takes its leases with it.
	Leases []string `json:"leases,omitempty"`
}

type journalToken struct {
	Value    string `json:"value"`
	Accessor string `json:"accessor,omitempty"`
}

func keyName(journalPath string) string { return "paddock:" + journalPath }

// withCallersSettings returns c with what it takes from the caller's variables, for a process
// that may not have them.
func (c Config) withCallersSettings() Config {
	if c.Identity != nil {
		return c
	}
	c.Address, c.Namespace = c.address(), cmp.Or(c.Namespace, os.Getenv(api.EnvVaultNamespace))
	c.CACert, c.TLSServerName = cmp.Or(c.CACert, os.Getenv(api.EnvVaultCACert)), cmp.Or(c.TLSServerName, os.Getenv(api.EnvVaultTLSServerName))
	c.ClientCert, c.ClientKey = cmp.Or(c.ClientCert, os.Getenv(api.EnvVaultClientCert)), cmp.Or(c.ClientKey, os.Getenv(api.EnvVaultClientKey))
	return c
}

// writeJournal is called, with the lock held, when the session has more to revoke. A failure
// costs only what happens without a journal, and so must not stop a running task's requests.
func (s *session) writeJournal() {
	if s.config.Journal == "" {
		return
	}
	tokens := []journalToken{{s.client.Token(), orEmpty(s.accessor.Load())}}
	for _, t := range s.retired {
		tokens = append(tokens, journalToken{t.value, t.accessor})
	}
	j := journal{Version: journalVersion, Config: s.config}
	if s.identity == nil {
		j.Leases = s.leases
	}
	// The file comes first, so that no key is left that nobody would look for.
	if err := atomicfile.WriteJSON(s.config.Journal, j); err == nil {
		secret, _ := json.Marshal(tokens) // they are strings
		_ = keyring.Store(keyName(s.config.Journal), secret)
	}
}

// takeJournal reads the journal at path, and removes it with its tokens.
func takeJournal(path string) (j journal, tokens []journalToken, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return j, nil, err
	}
	if secret, err := keyring.Take(keyName(path)); err == nil {
		_ = json.Unmarshal(secret, &tokens) // the caller says what it could not revoke without them
	}
	_ = os.Remove(path) // or it goes with its directory
	err = versioned.Decode(data, journalVersion, &j)
	return j, tokens, err
}

// RevokeAbandoned revokes the tokens and leases of a broker that was never closed, whose
// [Config.Journal] was path. It does nothing if there are none. Report is called for each token.
func RevokeAbandoned(ctx context.Context, path string, report func(TokenEvent)) error {
	err := endAbandonedExchanges(ctx, path, report) // which may need the Vault token
	return errors.Join(err, revokeAbandonedInVault(ctx, path, report))
}

func revokeAbandonedInVault(ctx context.Context, path string, report func(TokenEvent)) error {
	j, tokens, err := takeJournal(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("read what to revoke in Vault: %w", err)
	}
	client, err := newClient(j.Config)
	if err != nil {
		return fmt.Errorf("revoke what the task had from Vault: %w", err)
	}
	s := &session{identity: j.Config.Identity, client: client, report: report, leases: slices.Clone(j.Leases)}
	defer s.disconnect()
	if s.identity == nil {
		if err := s.revokeAbandonedLeases(ctx, j.Config.Address, tokens); err != nil {
			return fmt.Errorf("revoke the task's Vault leases (%s): %w; use `vault lease revoke`", strings.Join(s.leases, ", "), err)
		}
		return nil
	}

	if tokens == nil {
		return errors.New("the task's Vault token is not in the kernel's keyring, and is left to expire")
	}
	for _, t := range tokens {
		s.retired = append(s.retired, token{value: t.Value, accessor: t.Accessor})
	}
	if err := s.revokeTokens(ctx); err != nil {
		return fmt.Errorf("revoke the task's Vault token, which is left to expire: %w", err)
	}
	return nil
}

// revokeAbandonedLeases uses the token that the leases were issued to. After a restart of the
// host it uses that of this process, if that is meant for the same Vault.
func (s *session) revokeAbandonedLeases(ctx context.Context, address string, tokens []journalToken) error {
	if tokens != nil {
		s.client.SetToken(tokens[0].Value)
	} else if address != (Config{}).address() || useCallersToken(s.client) != nil {
		return errors.New("there is no token for " + address)
	}
	return s.revokeLeases(ctx)
}
