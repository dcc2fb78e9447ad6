package driver

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/vault"
)

func TestScreenTaskNamesThePlaceAndNotTheSecret(t *testing.T) {
	const token = "hvs.0123456789abcdefghij"
	identity := &vault.Identity{AllocID: "alloc-1", File: filepath.Join(t.TempDir(), "paddock.jwt")}
	if err := os.WriteFile(filepath.Join(filepath.Dir(identity.File), "vault_token"), []byte(token), 0o600); err != nil {
		t.Fatal(err)
	}
	for want, task := range map[string]*pb.TaskConfig{
		"the variable URL":       {Env: map[string]string{"URL": "https://" + token + "@a.test"}},
		"the name of a variable": {Env: map[string]string{token: token}},
		"the task's config":      {MsgpackDriverConfig: []byte("\x81\xa7command\xb8" + token)},
	} {
		if err := screenTask(task, identity); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), token) {
			t.Errorf("got %v, want a refusal of %s", err, want)
		}
	}
	if err := screenTask(&pb.TaskConfig{Env: map[string]string{"A": "hvs.another"}}, identity); err != nil {
		t.Error(err)
	}
}
