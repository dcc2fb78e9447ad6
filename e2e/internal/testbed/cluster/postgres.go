package cluster

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// nobody is the user and group that PostgreSQL runs as, since it refuses to be root.
const nobody = 65534

// A Postgres is a running PostgreSQL on port 5432 of a host. It takes only SCRAM over TLS,
// with a certificate from the authority in [testbed.CAFile]. It has a database "orders".
type Postgres struct {
	*testbed.Host
	dir string
}

// PostgresProgram returns the path of one of PostgreSQL's programs. The psql on PATH is only a wrapper.
func PostgresProgram(t testing.TB, name string) string {
	t.Helper()
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + name) // the pattern is valid
	testenv.Need(t, found != nil, "the package postgresql")
	return found[len(found)-1]
}

// StartPostgres runs a server on the host for the length of a test. Rules go first in its pg_hba.conf.
func StartPostgres(t testing.TB, host *testbed.Host, rules ...string) *Postgres {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatalf("start PostgreSQL: %v", err)
		}
	}
	dir, err := os.MkdirTemp("/run", "postgres")
	check(err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) }) // /run goes with the testbed
	pair, hba := filepath.Join(dir, "server.pem"), filepath.Join(dir, "hba.conf")
	check(host.WriteKeyPair(pair))
	check(os.WriteFile(hba, []byte(strings.Join(rules, "\n")+"\nlocal all all trust\nhostssl all all all scram-sha-256\n"), 0o644))
	check(os.Chown(dir, nobody, nobody))
	check(os.Chown(pair, nobody, nobody))
	log, err := os.Create(filepath.Join(dir, "log"))
	check(err)
	defer log.Close()

	cmd := exec.Command("sh", "-ec", `"$0" --no-sync --no-locale -E UTF8 -U postgres data
		exec "$1" -D data -F -l -h "$2" -k "$PWD" -c hba_file="$3" -c ssl_cert_file="$4" -c ssl_key_file="$4" -c shared_buffers=16MB`,
		PostgresProgram(t, "initdb"), PostgresProgram(t, "postgres"), host.Addr.String(), hba, pair)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	check(host.Do(cmd.Start))
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGINT) // it may have failed to start
		_ = cmd.Wait()
	})
	p := &Postgres{host, dir}
	check(testbed.Await(t.Context(), time.Minute, func() error {
		if text := p.Log(); !strings.Contains(text, "ready to accept connections") {
			return fmt.Errorf("it is not ready:\n%s", text)
		}
		return nil
	}))
	p.SQL(t, "postgres", "CREATE DATABASE orders")
	return p
}

// Log returns what the server has logged.
func (p *Postgres) Log() string {
	text, _ := os.ReadFile(filepath.Join(p.dir, "log")) // it was created before the server started
	return string(text)
}

// SQL runs statements in a database as the superuser, and returns the rows, a line for each.
func (p *Postgres) SQL(t testing.TB, database, statements string) string {
	t.Helper()
	cmd := exec.CommandContext(context.Background(), PostgresProgram(t, "psql"), "-XAtq", "-v", "ON_ERROR_STOP=1", "-h", p.dir, "-U", "postgres", database)
	cmd.Stdin = strings.NewReader(statements)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", statements, err, out)
	}
	return strings.TrimSpace(string(out))
}

// ConnectVault gives Vault's database engine, which must be mounted at database/, a connection named
// "orders" to that database. Vault's user there may create roles, and is no superuser.
func (p *Postgres) ConnectVault(t testing.TB, v *Vault) {
	t.Helper()
	password := rand.Text()
	p.SQL(t, "orders", "CREATE ROLE vault LOGIN CREATEROLE PASSWORD '"+password+"'")
	_, err := v.Logical().Write("database/config/orders", map[string]any{
		"plugin_name": "postgresql-database-plugin", "allowed_roles": "*", "username": "vault", "password": password,
		"password_authentication": "scram-sha-256",
		"connection_url":          "postgresql://{{username}}:{{password}}@" + p.Name + "/orders?sslmode=verify-full&sslrootcert=" + testbed.CAFile,
	})
	if err != nil {
		t.Fatalf("connect Vault to PostgreSQL: %v", err)
	}
}
