package plan

import (
	"fmt"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

const (
	// TrustBundle is the file in a sandbox that has the gateway's authority, and the image's.
	TrustBundle = "/run/paddock/ca-bundle.pem"
	// PostgresRootsVariable names that file for PostgreSQL's clients.
	PostgresRootsVariable = "PGSSLROOTCERT"
)

// Postgres narrows a credential for PostgreSQL.
type Postgres struct {
	// Database, if it is set, is the only one, and that of a client that names none.
	Database string `json:"database,omitempty"`
	// MayAlterRole lets a workload change a user that outlasts its task.
	MayAlterRole bool `json:"may_alter_role,omitempty"`
}

// HasOwnUser reports whether the credential's database user is made for one task, under a lease.
func (c Credential) HasOwnUser() bool {
	return c.Protocol == ProtocolPostgres && c.Vault != nil && c.Vault.Dynamic == DynamicRead
}

// GuardsRole reports whether statements are refused that could change the user's password or settings.
func (c Credential) GuardsRole() bool { return !c.HasOwnUser() && !c.Postgres.MayAlterRole }

// Connect judges a login to a database on one of the credential's hosts.
func (c Credential) Connect(database string) Verdict {
	if only := c.Postgres.Database; only != "" && database != only {
		return Verdict{
			Code:   DenyCredentialScope,
			Reason: fmt.Sprintf("credential %q is for the database %q, not %s", c.Name, only, message.Quote(database)),
			Fix:    "the operator can change database in that credential's block",
		}
	}
	return Verdict{Allow: true}
}
