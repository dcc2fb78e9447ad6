//go:build e2e

package broker_test

import (
	"bufio"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

func TestRunSaysThatItWaitsForVaultAndCanBeInterrupted(t *testing.T) {
	begin(t)
	leaderless := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"errors": ["no active Vault instance found"]}`, http.StatusServiceUnavailable)
	}))
	defer leaderless.Close()
	dir, state := t.TempDir(), t.TempDir()
	testbed.CheckLeaks(t, state)
	busybox, err := testimage.Busybox()
	must(t, err)
	must(t, testimage.WriteLayout(filepath.Join(dir, "image"), busybox))
	rules := filepath.Join(dir, "policy.hcl")
	must(t, os.WriteFile(rules, []byte("credential \"key\" {\nvault { path = \"secret/key\" }\nhosts = [\"api.test\"]\n}"), 0o600))

	cmd := paddock(t, "run", "--state-dir", state, "--policy", rules, "--credential", "key",
		"--isolation", string(anyIsolation(t)), "--disk", "64MiB", "--image", "oci:"+filepath.Join(dir, "image"), "--", "true")
	cmd.Env = append(cmd.Env, "VAULT_ADDR="+leaderless.URL)
	pipe, err := cmd.StderrPipe()
	must(t, err)
	must(t, cmd.Start())
	stderr, said := bufio.NewReader(pipe), ""
	for !strings.Contains(said, "waiting up to") {
		line, err := stderr.ReadString('\n')
		said += line
		if err != nil {
			t.Fatalf("run ended with: %s", said)
		}
	}
	must(t, cmd.Process.Signal(syscall.SIGINT))
	rest, err := io.ReadAll(stderr)
	must(t, err)
	if cmd.Wait() == nil {
		t.Error("the interrupted run succeeded")
	}
	wantText(t, said+string(rest), "no active Vault instance found", "stopped before the command started")
}
