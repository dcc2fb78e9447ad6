package vault

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A DatabaseRole is a role to write in Vault's database engine, for PostgreSQL.
type DatabaseRole struct {
	// Path is where its users are read, such as database/creds/agents.
	Path string
	// Connection is the name of the engine's configuration for the database.
	Connection string
	// Group is the role in PostgreSQL whose grants each user gets.
	Group string
}

// databaseRoleSyntax admits only names that need no escaping in SQL, and at which Vault splits no statement.
var databaseRoleSyntax = lazy.Regexp(`^([\w./-]+/creds/[\w.-]+)=([\w.-]+):([\w.-]{1,63})$`)

// ParseDatabaseRole reads PATH=CONNECTION:GROUP.
func ParseDatabaseRole(text string) (DatabaseRole, error) {
	parts := databaseRoleSyntax().FindStringSubmatch(strings.TrimSpace(text))
	if parts == nil {
		return DatabaseRole{}, fmt.Errorf("%.200q is not PATH=CONNECTION:GROUP, such as database/creds/agents=orders:readers, with names of letters, digits, -, _ and dots", text)
	}
	return DatabaseRole{Path: parts[1], Connection: parts[2], Group: parts[3]}, nil
}

// ifUserExists makes one statement of PL/pgSQL, for Vault's user to run. It keeps to the system's
// own functions and operators, since the workload may have made others of the same names.
func ifUserExists(body string) string {
	return `DO $$ DECLARE heir text; BEGIN SET LOCAL search_path = pg_catalog, pg_temp;
IF EXISTS (SELECT FROM pg_roles WHERE rolname = '{{name}}') THEN
` + body + `
END IF; END $$`
}

// endSessions waits for the user's processes to go, with their locks and temporary tables.
const endSessions = `FOR attempt IN 1..100 LOOP
  PERFORM pg_stat_clear_snapshot();
  PERFORM pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{{name}}';
  EXIT WHEN NOT FOUND;
  PERFORM pg_sleep(0.05);
END LOOP;`

// handOverObjects gives them to the user's group, which could have made them. They never go to Vault's
// user, whose rights a view or a function would take on.
const handOverObjects = `SELECT min(g.rolname::text) INTO heir FROM pg_auth_members m, pg_roles g, pg_roles u
  WHERE g.oid = m.roleid AND u.oid = m.member AND u.rolname = '{{name}}' AND left(g.rolname, 3) != 'pg_';
IF heir IS NOT NULL THEN BEGIN
  EXECUTE format('REASSIGN OWNED BY %I TO %I', '{{name}}', heir);
EXCEPTION WHEN insufficient_privilege THEN NULL;
END; END IF;`

// revocationStatements end a user whatever it has done. Vault's own leave its sessions open, and
// fail if it owns anything, so that a password which the workload has set would still work.
func revocationStatements() []string {
	return []string{
		ifUserExists(`GRANT "{{name}}" TO CURRENT_USER;`), // which lets it do the rest, even if it is no superuser
		ifUserExists(endSessions),                         // one of which may have locked the role's row
		ifUserExists(`ALTER ROLE "{{name}}" NOLOGIN PASSWORD NULL;`),
		"COMMIT",                  // Vault's transaction, so that no later failure undoes that
		ifUserExists(endSessions), // that began before the commit
		ifUserExists(handOverObjects + "\n" + `DROP OWNED BY "{{name}}"; DROP ROLE "{{name}}";`),
	}
}

const revocationField = "revocation_statements"

// rolePath returns where the role is configured whose users are read at a path, or "" if that is not a database engine's.
func rolePath(users string) string {
	mount, ok := strings.CutSuffix(path.Dir(users), "/creds")
	if !ok {
		return ""
	}
	return mount + "/roles/" + path.Base(users)
}

// AddDatabaseRoles adds the roles to write. Every other role from which the policy reads users for
// PostgreSQL must exist, and gets [revocationStatements] unless it has some.
func (s *Setup) AddDatabaseRoles(profiles []plan.VaultRole, roles []DatabaseRole) error {
	var used []string
	for _, profile := range profiles {
		used = append(used, profile.DatabaseUsers...)
	}
	anySegment := strings.NewReplacer(plan.NamespaceMark, "*", plan.JobMark, "*")
	for _, role := range roles {
		if !slices.ContainsFunc(used, func(pattern string) bool {
			matches, _ := path.Match(anySegment.Replace(pattern), role.Path) // a bad pattern matches nothing
			return matches
		}) {
			return fmt.Errorf(`no profile has a credential with protocol = "postgres" and dynamic = "read" whose path is %s`, role.Path)
		}
		s.writes = append(s.writes, write{path: rolePath(role.Path), data: map[string]any{
			"db_name": role.Connection, "default_ttl": "1h",
			"creation_statements": []string{`CREATE ROLE "{{name}}" LOGIN PASSWORD '{{password}}' VALID UNTIL '{{expiration}}' IN ROLE "` + role.Group + `"`},
			revocationField:       revocationStatements(),
		}})
	}
	slices.Sort(used)
	for _, users := range slices.Compact(used) {
		written := slices.ContainsFunc(roles, func(r DatabaseRole) bool { return r.Path == users })
		if !written && rolePath(users) != "" && anySegment.Replace(users) == users {
			s.writes = append(s.writes, write{path: rolePath(users), data: map[string]any{revocationField: revocationStatements()}, unlessRevocable: true})
		}
	}
	return nil
}

// hasRevocationStatements reports whether the database role at a path has any.
func (s *Setup) hasRevocationStatements(ctx context.Context, path string) (bool, error) {
	role, err := s.client.Logical().ReadWithContext(ctx, path)
	if err != nil {
		return false, sanitize(err, s.client.Token())
	}
	if role == nil {
		return false, errors.New("there is no such role: write it first, or have it written with --database-role")
	}
	statements, _ := role.Data[revocationField].([]any)
	return len(statements) > 0, nil
}
