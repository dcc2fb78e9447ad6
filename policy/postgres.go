package policy

import (
	"slices"
	"strings"
	"unicode"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxDatabaseName is PostgreSQL's own limit. It cuts a longer name short.
const maxDatabaseName = 63

func (b credentialBlock) parsePostgres(at location) plan.Postgres {
	if len(b.Database) > maxDatabaseName || strings.ContainsFunc(b.Database, unicode.IsControl) {
		at.field("database").reportf("a database's name has at most %d bytes, and no control character", maxDatabaseName)
	}
	return plan.Postgres{Database: b.Database, MayAlterRole: b.MayAlterRole}
}

// trustGatewayForPostgres lets sslmode=verify-full work, since libpq reads none of the usual stores. Other
// tasks do not get the variable, which would make libpq verify servers whose TLS passes through.
func trustGatewayForPostgres(p *plan.Plan) {
	_, chosen := p.Env[plan.PostgresRootsVariable]
	if !chosen && slices.ContainsFunc(p.Credentials, func(c plan.Credential) bool { return c.Protocol == plan.ProtocolPostgres }) {
		setEnv(p, plan.PostgresRootsVariable, plan.TrustBundle)
	}
}
