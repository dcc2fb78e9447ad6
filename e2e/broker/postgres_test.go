//go:build e2e

package broker_test

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A database is PostgreSQL at db.test, whose group "writers" may use the table "items" and make others.
type database struct {
	*cluster.Postgres
	t *testing.T
}

func serveDatabase(t *testing.T, rules ...string) database {
	t.Helper()
	db := database{cluster.StartPostgres(t, testbed.Internet.Host(t, "db.test"), rules...), t}
	db.ConnectVault(t, shared.Vault)
	db.SQL(t, "orders", `
		CREATE ROLE writers ADMIN vault;
		CREATE TABLE items (id int PRIMARY KEY, name text);
		CREATE TABLE salaries ();
		GRANT ALL ON items TO writers;
		GRANT CREATE ON SCHEMA public TO writers`)
	return db
}

// await runs a query as the superuser until it gives these rows.
func (db database) await(query, want string) {
	db.t.Helper()
	eventually(db.t, func() error {
		if got := db.SQL(db.t, "orders", query); got != want {
			return fmt.Errorf("%s gives %q, want %q\n%s", query, got, want, db.Log())
		}
		return nil
	})
}

const (
	leasedUsers = "SELECT count(*) FROM pg_roles WHERE rolname LIKE 'v-%'"
	sessions    = "SELECT count(*) FROM pg_stat_activity WHERE usename NOT IN ('postgres', 'vault')"
	sleepers    = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND usename <> 'vault'"
)

// wantNothingLeft waits for Vault to end every lease, which it does in the background.
func (db database) wantNothingLeft() {
	db.t.Helper()
	db.await(leasedUsers, "0")
	db.await(sessions, "0")
	eventually(db.t, func() error {
		if left := leases(db.t, "database/creds"); len(left) > 0 {
			return fmt.Errorf("leases are left: %s", left)
		}
		return nil
	})
}

func withPsql(t *testing.T, base v1.Image, more ...testimage.File) (v1.Image, error) {
	psql := cluster.PostgresProgram(t, "psql")
	base, err := testimage.WithPrograms(base, psql)
	must(t, err)
	layer, err := testimage.Layer(append(more, testimage.File{Name: "usr/bin/psql", Mode: 0o755, Body: "#!/bin/sh\nexec " + psql + ` -h db.test -At "$@"`})...)
	must(t, err)
	return mutate.AppendLayers(base, layer)
}

// psqlImage is small enough to read whole from an emulated guest.
func psqlImage(t *testing.T) string {
	return image(t, "psql", func() (v1.Image, error) {
		base, err := testimage.Busybox()
		must(t, err)
		return withPsql(t, base)
	})
}

func TestPostgresClients(t *testing.T) {
	begin(t)
	packages, err := filepath.Abs("../../.tools/psycopg/packages")
	must(t, err)
	_, err = os.Stat(packages)
	testenv.Need(t, err == nil, "psycopg in .tools/psycopg; `make setup` installs it")
	clients := image(t, "database-clients", func() (v1.Image, error) {
		base, err := testimage.Python()
		must(t, err)
		base, err = testimage.WithPrograms(base, packages)
		must(t, err)
		return withPsql(t, base,
			testimage.File{Name: pgxProgram[1:], Mode: 0o755, Body: read(t, "/proc/self/exe")},
			testimage.File{Name: "database.py", Body: read(t, "testdata/database.py")},
			testimage.File{Name: "database.sql", Body: read(t, "testdata/database.sql")})
	})

	testbed.EachIsolation(t, testbed.DefaultProbe, func(t *testing.T, isolation plan.Isolation) {
		db := serveDatabase(t)
		longest := 17 << 20 // more than the gateway may hold of a message
		if isolation != plan.Namespace {
			longest = 64 << 10 // emulated TLS is slow
		}
		k := job{namespace: "databases", credentials: "leased", isolation: isolation, image: clients, mhz: cluster.CoreMHz, mib: 512, script: `
			exec 2>&1
			for mode in disable prefer require verify-full; do
				psql "dbname=orders sslmode=$mode" -c "select '$mode: ' || ssl from pg_stat_ssl where pid = pg_backend_pid()"
			done
			psql orders -f /database.sql
			psql orders -c 'select pg_sleep(987654)' &
			until psql orders -c 'select wait_event from pg_stat_activity' | grep -q PgSleep; do sleep 0.1; done
			kill -INT $!; wait
			psql absent
			PYTHONPATH=` + packages + ` python /database.py && ` + fmt.Sprint(pgxProgram, " ", longest)}.place(t)
		wantText(t, k.output(),
			"disable: true\nprefer: true\nrequire: true\nverify-full: true\n", "\nCOPY 2\n", "2\tconfidential two\n", "it's confidential",
			"permission denied for table salaries", `invalid input syntax for type integer: "confidential"`,
			"canceling statement due to user request", `database "absent" does not exist`,
			"psycopg counts (11,)", "psycopg is told: Key (id)=(987654) already exists.", "psycopg cancels",
			"pgx copies 2", "pgx gets a long value back: true", "pgx cancels")
		db.await("SELECT name FROM items WHERE id >= 200 AND id < 300", "confidential too")
		k.wantRevoked()
		db.wantNothingLeft()
		if log := db.Log(); strings.Contains(log, "in cancel request") {
			t.Errorf("a session that ended in good order was cancelled:\n%s", log)
		}

		wantText(t, summaries(k.events(record.TypeLogin)), "db.test:5432/orders as v-", "with credential leased", "there is no such database")
		statements := k.events(record.TypeStatement)
		wantText(t, summaries(statements),
			"db.test:5432/orders copy items from stdin", "select ?, ?, ?, ?, ?", "failed with SQLSTATE 22P02", "failed with SQLSTATE 23505",
			"select count(*) from items where name = $1", `AS insert into items values ($1, $2)`, `EXECUTE "_pg3_0"`, "AS delete from items where id = $1")
		for _, e := range slices.Concat(statements, k.events(record.TypeLogin), k.events(record.TypeNet)) {
			if text := e.Statement + e.Reason; strings.Contains(text, "confidential") || strings.Contains(text, "987654") || e.Verdict == record.Deny {
				t.Errorf("the record has a value or a denial: %s", e.Summary())
			}
		}
	})
}

// entrench does what it can to make a user outlast its task. It makes a function that Vault might
// call by mistake. Its last session keeps a lock on the user's own row, and would not notice that its client has gone.
const entrench = `psql orders -c "create table mine as select '$CONTROL' as a; select * from mine" | tee /tmp/rows
	psql orders -c "create function me() returns name security definer return current_user; select lo_create(0); create temporary table t ()"
	psql orders -c 'create function "left"(name, int) returns text return (1 / 0)::text'
	psql orders -c "select '$CONTROL'" -c "create table $CONTROL ()"
	psql orders -c "alter role current_user password 'chosen'" -c "set client_connection_check_interval = 0" \
		-c "begin; alter role current_user password 'again'; select pg_sleep(86400)"`

func TestADatabaseUserStaysSecretAndEndsWithItsTask(t *testing.T) {
	begin(t)
	for _, end := range []string{"stop", "killed supervisor"} {
		t.Run(end, func(t *testing.T) {
			isolation := anyIsolation(t)
			if end != "stop" {
				isolation = testbed.StrongestIsolation(t, testbed.DefaultProbe)
			}
			db, control := serveDatabase(t), "planted"+strings.ToLower(rand.Text()[:12])
			k := job{
				namespace: "databases", credentials: "leased", isolation: isolation, image: psqlImage(t), mhz: cluster.CoreMHz,
				script: entrench, task: fmt.Sprintf("env { CONTROL = %q }\nkill_signal = \"SIGKILL\"", control),
			}.start(t)
			db.await(sleepers, "1")
			db.await(leasedUsers, "1")

			password := leasedPassword(t, k.events(record.TypeLogin)[0].User)
			search := func(place string, data []byte) {
				t.Helper()
				if !bytes.Contains(data, []byte(control)) || bytes.Contains(data, []byte(password)) {
					t.Errorf("%s (%d bytes) should have the control, and not the password", place, len(data))
				}
			}
			search("the guest's environment", []byte(k.sh("env; cat /proc/[0-9]*/environ")))
			search("the guest's files", []byte(k.sh("cd /; tar -c $(ls -A | grep -vxE 'proc|sys|dev') dev/shm")))
			search("the machine's memory", k.machineMemory())
			search("the gateway's memory", memoryOf(t, k.pid("gateway")))
			search("Paddock's state", filesUnder(t, filepath.Join(shared.Nomad.StateDir, "sandboxes")))
			if !bytes.Contains(memoryOf(t, k.pid("supervisor")), []byte(password)) {
				t.Error("the search missed the password in the supervisor")
			}

			if end == "stop" {
				must(t, k.Job.Stop())
			} else {
				must(t, syscall.Kill(k.pid("supervisor"), syscall.SIGKILL))
			}
			e := k.wait()
			k.wantRevoked()
			db.wantNothingLeft()
			db.await("SELECT relowner::regrole, me() FROM pg_class WHERE relname = 'mine'", "writers|writers")
			db.await("SELECT proowner::regrole FROM pg_proc WHERE proname = 'left' AND pronamespace = 'public'::regnamespace", "writers")
			search("the record", filesUnder(t, e.Record))
			search("the logs", []byte(e.Stdout+e.Stderr+db.Log()+read(t, shared.Nomad.Dir, "client.log")))
		})
	}
}

// leasedPassword finds what Vault issued, in its audit log.
func leasedPassword(t *testing.T, user string) string {
	t.Helper()
	for line := range strings.Lines(read(t, shared.Nomad.Dir, "raw.audit")) {
		var entry struct {
			Response struct {
				Data struct{ Username, Password string }
			}
		}
		if json.Unmarshal([]byte(line), &entry) == nil && entry.Response.Data.Username == user {
			return entry.Response.Data.Password
		}
	}
	t.Fatalf("Vault did not issue %q", user)
	return ""
}

// Vault's connection cannot drop what a user owns in another database.
func TestAUserThatCannotBeDroppedIsLockedOut(t *testing.T) {
	begin(t)
	db := serveDatabase(t)
	k := job{namespace: "databases", credentials: "leased", image: psqlImage(t),
		script: `psql postgres -c "select lo_create(0); alter role current_user password 'chosen'"`}.place(t)
	k.output()
	db.await("SELECT rolcanlogin, rolpassword IS NULL FROM pg_authid WHERE rolname LIKE 'v-%'", "f|t")

	lease := leases(t, "database/creds/agents")[0] // which Vault keeps, to try again
	db.SQL(t, "postgres", "SELECT lo_unlink(oid) FROM pg_largeobject_metadata")
	write(t, "sys/leases/revoke", map[string]any{"lease_id": lease, "sync": true})
	db.wantNothingLeft()
}

// longestTokenLife asks Vault to renew the task's token for as long as it will.
func (k task) longestTokenLife() time.Duration {
	renewed, err := shared.Vault.Auth().Token().RenewAccessor(k.accessors()[0], math.MaxInt32)
	must(k.t, err)
	return time.Duration(renewed.Auth.LeaseDuration) * time.Second
}

const writeBriefRole = `vault delete database/roles/brief
	vault write database/roles/brief db_name=orders default_ttl=12s \
		creation_statements="CREATE ROLE \"{{name}}\" LOGIN PASSWORD '{{password}}' VALID UNTIL '{{expiration}}'"`

func TestRevocationEndsDatabaseSessions(t *testing.T) {
	begin(t)
	db := serveDatabase(t)
	// The script gives a role revocation statements, as --apply has done.
	asAdmin(t, writeBriefRole+`
		"$PADDOCK" vault init --policy "$POLICY" --node 127.0.0.1 | sh
		vault read -field=revocation_statements database/roles/brief | grep -q NOLOGIN`)
	k := job{namespace: "databases", credentials: "short-lived", image: psqlImage(t), task: `kill_signal = "SIGKILL"`,
		script: `while :; do psql -c 'select pg_sleep(86400)' 2>&1; echo ended; sleep 0.5; done`}.start(t)
	const users = "SELECT usename FROM pg_stat_activity WHERE usename LIKE 'v-%'"
	db.await(sleepers, "1")
	first, lease := db.SQL(t, "orders", users), leases(t, "database/creds/brief")[0]
	eventually(t, func() error {
		if info, err := shared.Vault.Sys().Lookup(lease); err != nil || info.Data["last_renewal"] == nil {
			return fmt.Errorf("the lease of an open session has not been renewed (%w)", err)
		}
		return nil
	})
	db.await(users, first)
	if longest := k.longestTokenLife(); longest < 24*time.Hour {
		t.Errorf("the task's token, and so its sessions, can last only %s", longest)
	}

	must(t, shared.Vault.Sys().Revoke(lease))
	db.await("SELECT count(*) FROM pg_roles WHERE rolname = '"+first+"'", "0")
	db.await(sleepers, "1") // as a new user

	state := "--state-dir=" + shared.Nomad.StateDir
	wantText(t, onHost(t, testbed.Paddock(t), "audit", "search", state, "--json", "--credential", "short-lived", "--host", "db.test"), k.sandbox().ID())
	onHost(t, testbed.Paddock(t), "quarantine", state, k.sandbox().ID())
	db.wantNothingLeft()
	onHost(t, testbed.Paddock(t), "release", state, k.sandbox().ID())
	db.await(sleepers, "1")

	out, err := paddock(t, "revoke", "--state-dir", shared.Nomad.StateDir, k.sandbox().ID(), "--credential", "short-lived").CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	db.wantNothingLeft()
	wantText(t, k.sh("psql -c 'select 1'"), "FATAL:  paddock:", "revoked")
}

// queuedSleeps returns, for printf, a session that sends several endless statements at once.
func queuedSleeps(t *testing.T) (escaped string) {
	sleep := &pgproto3.Query{String: "select pg_sleep(86400)"}
	for _, m := range []pgproto3.Message{
		&pgproto3.StartupMessage{ProtocolVersion: pgproto3.ProtocolVersion30, Parameters: map[string]string{"user": "any"}},
		&pgproto3.Query{String: "set client_connection_check_interval = 0"}, sleep, sleep, sleep, sleep,
	} {
		encoded, err := m.Encode(nil)
		must(t, err)
		for _, b := range encoded {
			escaped += fmt.Sprintf(`\%03o`, b)
		}
	}
	return escaped
}

func TestDatabaseUsersThatOutlastTheirTasks(t *testing.T) {
	begin(t)
	db := serveDatabase(t, "hostssl all old all password")
	password := "pa\u0308ss\u00adword:\u00a0" + rand.Text() // which SASLprep changes in three ways
	db.SQL(t, "orders", fmt.Sprintf("CREATE ROLE app LOGIN ADMIN vault; CREATE ROLE kept LOGIN PASSWORD '%[1]s'; CREATE ROLE old LOGIN PASSWORD '%[1]s'", password))
	const roles = "SELECT rolpassword, (SELECT count(*) FROM pg_db_role_setting) FROM pg_authid WHERE rolname IN ('app', 'kept') ORDER BY rolname"

	t.Run("static role", func(t *testing.T) {
		write(t, "database/static-roles/app", map[string]any{"db_name": "orders", "username": "app", "rotation_period": "24h"})
		defer asAdmin(t, "vault delete database/static-roles/app")
		k := job{namespace: "databases", credentials: "static", image: psqlImage(t), task: `kill_signal = "SIGKILL"`,
			script: "psql -c 'select pg_sleep(86400)'"}.start(t)
		db.await(sleepers, "1")

		before := db.SQL(t, "orders", roles)
		out := k.sh(`psql -v VERBOSITY=verbose -c "alter role app password 'chosen'" -c "select 1; alter user current_user set search_path = mine" \
			-c "do \$\$ begin execute 'alter role app password ''chosen'''; end \$\$" \
			-c "create function pg_temp.f() returns void language sql as 'alter role app password null'" \
			-c "set standard_conforming_strings = off" -c "select '\\''; alter role app password null; --'" \
			-c "select 'still here as ' || current_user"; psql postgres`)
		if strings.Count(out, "42501: paddock: this database user outlasts the task") != 4 {
			t.Errorf("want four refusals:\n%s", out)
		}
		wantText(t, out, "depends on standard_conforming_strings", "still here as app", `is for the database "orders", not "postgres"`)
		db.await(roles, before)
		wantText(t, summaries(k.events(record.TypeNet)), "may_alter_role")

		write(t, "database/rotate-role/app", nil)
		eventually(t, func() error { return lacking(k.sh(`sleep 0.2; psql -c "select 'in' || 'side'"`), "inside") })
		db.await(sleepers, "1")
		must(t, syscall.Kill(k.pid("supervisor"), syscall.SIGKILL))
		k.wait()
		db.await(sessions, "0")
	})

	for _, end := range []string{"stop", "quarantine", "killed supervisor"} {
		t.Run("statements that ignore their client, at a "+end, func(t *testing.T) {
			write(t, "secret/data/databases/app", map[string]any{"data": map[string]any{"username": "kept", "password": password}})
			k := job{namespace: "databases", credentials: "stored", image: psqlImage(t), task: `kill_signal = "SIGKILL"`,
				script: "(printf '" + queuedSleeps(t) + "'; sleep 86400) | nc db.test 5432; sleep 86400"}.start(t)
			db.await(sleepers, "1")
			if end == "quarantine" {
				onHost(t, testbed.Paddock(t), "quarantine", "--state-dir", shared.Nomad.StateDir, k.sandbox().ID())
				db.await(sessions, "0")
				onHost(t, testbed.Paddock(t), "release", "--state-dir", shared.Nomad.StateDir, k.sandbox().ID())
			}
			if end == "killed supervisor" {
				must(t, syscall.Kill(k.pid("supervisor"), syscall.SIGKILL))
			} else {
				must(t, k.Job.Stop())
			}
			k.wait()
			db.await(sessions, "0")
		})
	}

	t.Run("KV", func(t *testing.T) {
		write(t, "secret/data/databases/app", map[string]any{"data": map[string]any{"username": "kept", "password": password}})
		k := job{namespace: "databases", credentials: "stored", image: psqlImage(t), script: "psql -c 'select current_user' -c 'select pg_sleep(86400)'"}.start(t)
		db.await(sleepers, "1")
		must(t, shared.Vault.KVv2("secret").Delete(t.Context(), "databases/app"))
		e := k.wait()
		wantText(t, e.Stdout+e.Stderr, "kept\n", "FATAL:  paddock: the session has ended", "it has been deleted")
		wantText(t, summaries(k.events(record.TypeCredential)), "ended a session")
		db.await(sessions, "0")
	})

	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "login"), []byte("kept:"+password+"\n"), 0o600))
	for name, c := range map[string]struct{ settings, login, want string }{
		"from_file, with its own CA": {fmt.Sprintf("from_file = %q\nca_cert = %q", filepath.Join(dir, "login"), testbed.CAFile), "", "I am kept"},
		"from_env":                   {"from_env = \"LOGIN\"\nmay_alter_role = true", "kept:" + password, "I am kept\nDO\n"},
		"a wrong password":           {`from_env = "LOGIN"`, "kept:wrong", "password authentication failed"},
		"asked for in cleartext":     {`from_env = "LOGIN"`, "old:" + password, "does not log this user in with SCRAM"},
		"a URL":                      {`from_env = "LOGIN"`, "postgres://kept:a@db.test/orders", "is not USER:PASSWORD"},
	} {
		t.Run(name, func(t *testing.T) {
			rules, state := filepath.Join(t.TempDir(), "policy.hcl"), t.TempDir()
			testbed.CheckLeaks(t, state)
			must(t, os.WriteFile(rules, []byte("credential \"db\" {\nprotocol = \"postgres\"\nhosts = [\"db.test\"]\n"+c.settings+"\n}"), 0o600))
			args := []string{"run", "--state-dir", state, "--policy", rules, "--credential", "db", "--isolation", string(anyIsolation(t)), "--image", psqlImage(t)}
			if !strings.Contains(c.settings, "ca_cert") {
				args = append(args, "--upstream-ca", testbed.CAFile)
			}
			run := paddock(t, append(args, "--", "psql", "orders", "-c", "select 'I am ' || current_user", "-c", "do 'begin end'")...)
			run.Env = append(run.Env, "LOGIN="+c.login)
			out, _ := run.CombinedOutput() // which says how it went
			wantText(t, string(out), c.want)
		})
	}
}
