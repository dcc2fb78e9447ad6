package vault

import (
	"bytes"
	"crypto/ed25519"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

var anySigner = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))

func TestSecretsPrintRedacted(t *testing.T) {
	secret, err := newSecret("it", "hunter2")
	must(t, err)
	holder := struct{ Exported, unexported Secret }{secret, secret}
	var out bytes.Buffer
	for _, v := range []any{secret, &secret, holder} {
		for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%d"} {
			fmt.Fprintf(&out, verb, v)
		}
		must(t, json.NewEncoder(&out).Encode(v))
		slog.New(slog.NewTextHandler(&out, nil)).Info("", "v", v)
		slog.New(slog.NewJSONHandler(&out, nil)).Info("", "v", v)
	}
	if strings.Contains(out.String(), secret.Reveal()) || !strings.Contains(out.String(), redacted) {
		t.Errorf("printed %s", &out)
	}
}

func TestLocalSourcesNeedNoVault(t *testing.T) {
	t.Setenv("PADDOCK_TEST_KEY", "from env")
	file := filepath.Join(t.TempDir(), "key")
	must(t, os.WriteFile(file, []byte("\uFEFFfirst\r\n"), 0o600))
	synctest.Test(t, func(t *testing.T) {
		b, err := Open(t.Context(), Config{Identity: &Identity{}}, "",
			[]plan.Credential{{Name: "env", FromEnv: "PADDOCK_TEST_KEY"}, {Name: "file", FromFile: file}}, ignore, noWait(t))
		must(t, err)
		wantSecret(t, b, "env", "from env")
		_, err = b.Secret(t.Context(), "other")
		wantError(t, err, "not one of this task's")

		must(t, os.Remove(file))
		wantSecret(t, b, "file", "first")
		time.Sleep(secretLifetime)
		_, err = b.Secret(t.Context(), "file")
		wantError(t, err, "no such file")

		must(t, os.WriteFile(file, []byte("second"), 0o600))
		_, err = b.Secret(t.Context(), "file")
		wantError(t, err, "no such file")
		time.Sleep(failureLifetime)
		wantSecret(t, b, "file", "second")
		must(t, b.Close(t.Context()))
	})
}

func TestBadLocalSourcesAreReportedTogether(t *testing.T) {
	t.Setenv("PADDOCK_TEST_KEY", " ")
	_, err := Open(t.Context(), Config{}, "", []plan.Credential{
		{Name: "a", FromEnv: "PADDOCK_TEST_KEY"}, {Name: "b", FromEnv: "PADDOCK_TEST_UNSET"}, {Name: "c", FromFile: "/dev/zero"},
	}, ignore, noWait(t))
	for _, want := range []string{"PADDOCK_TEST_KEY is empty", "PADDOCK_TEST_UNSET is not set", "not a regular file"} {
		wantError(t, err, want)
	}
}

func TestIdentityFile(t *testing.T) {
	moveAndLink := func(t *testing.T, path string) {
		must(t, os.Rename(path, path+".real"))
		must(t, os.Symlink(path+".real", path))
	}
	up := func(id *Identity, levels int) string { return filepath.Join(id.File, strings.Repeat("../", levels)) }
	for name, c := range map[string]struct {
		change func(*testing.T, *Identity)
		want   string
	}{
		"untouched":             {func(*testing.T, *Identity) {}, ""},
		"linked data directory": {func(t *testing.T, id *Identity) { moveAndLink(t, up(id, 3)) }, ""},
		"linked file":           {func(t *testing.T, id *Identity) { moveAndLink(t, id.File) }, "symbolic link"},
		"linked private":        {func(t *testing.T, id *Identity) { moveAndLink(t, up(id, 1)) }, "symbolic link"},
		"linked task":           {func(t *testing.T, id *Identity) { moveAndLink(t, up(id, 2)) }, "symbolic link"},
		"missing":               {func(t *testing.T, id *Identity) { must(t, os.Remove(id.File)) }, identityBlock},
		"empty":                 {func(t *testing.T, id *Identity) { must(t, os.Truncate(id.File, 0)) }, "not a JWT"},
		"huge":                  {func(t *testing.T, id *Identity) { must(t, os.Truncate(id.File, 1<<30)) }, "limit of 64KiB"},
		"another allocation's":  {func(_ *testing.T, id *Identity) { id.AllocID = "alloc-2" }, "nomad_allocation_id"},
		"another namespace's":   {func(_ *testing.T, id *Identity) { id.Namespace = "other" }, "nomad_namespace"},
		"another task's":        {func(_ *testing.T, id *Identity) { id.Task = "other" }, "nomad_task"},
		"FIFO": {func(t *testing.T, id *Identity) {
			must(t, os.Remove(id.File))
			must(t, syscall.Mkfifo(id.File, 0o600))
		}, "not a regular file"},
		"being rewritten": {func(t *testing.T, id *Identity) {
			whole, err := os.ReadFile(id.File)
			must(t, err)
			must(t, os.Truncate(id.File, 50))
			time.AfterFunc(time.Second+rereadPause/2, func() { must(t, os.WriteFile(id.File, whole, 0o600)) })
		}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			id, want := writeIdentity(t, anySigner, "agents")
			synctest.Test(t, func(t *testing.T) {
				c.change(t, &id)
				jwt, err := id.jwt(t.Context())
				if c.want != "" {
					wantError(t, err, c.want)
				} else if jwt != want {
					t.Errorf("got %q, %v", jwt, err)
				}
			})
		})
	}
}

// Something other than Vault answers at its address, and repeats what it is sent.
func TestEchoesStayOutOfErrors(t *testing.T) {
	for _, c := range []struct {
		status      int
		reply, want string
	}{
		{http.StatusBadRequest, `{"errors": [%q]}`, redacted},
		{http.StatusBadGateway, `<html>%s</html>`, "502: Bad Gateway"},
		{http.StatusOK, `{"auth": %q}`, "not Vault's"},
	} {
		echo := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			w.WriteHeader(c.status)
			fmt.Fprintf(w, c.reply, body)
		}))
		id, _ := writeIdentity(t, anySigner, "agents")
		_, err := open(t.Context(), Config{Address: echo.URL, Identity: &id}, "agents", []plan.Credential{kv(key)}, ignore, nil, time.Millisecond)
		echo.Close()
		wantError(t, err, c.want)
	}
}
