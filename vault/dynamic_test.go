package vault

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The AWS engine needs AWS, so a stand-in gives its replies.
func TestAWSSessionTokenUnderEitherName(t *testing.T) {
	t.Setenv("VAULT_TOKEN", "root-token")
	for name, c := range map[string]struct{ fields, want string }{
		"Vault since 1.16":         {`"session_token": "token", "security_token": "token"`, "id:key:token"},
		"OpenBao, and older Vault": {`"security_token": "token"`, "id:key:token"},
		"only the new name":        {`"session_token": "token"`, "id:key:token"},
		"an IAM user":              {`"session_token": null, "security_token": null`, "id:key"},
	} {
		t.Run(name, func(t *testing.T) {
			engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				fmt.Fprintf(w, `{"lease_id": "aws/creds/agent/1", "lease_duration": 900, "data": {"access_key": "id", "secret_key": "key", %s}}`, c.fields)
			}))
			defer engine.Close()
			b, err := Open(t.Context(), Config{Address: engine.URL}, "", []plan.Credential{{Name: "aws", Vault: &plan.VaultSecret{
				Path: "aws/creds/agent", Dynamic: plan.DynamicRead, Fields: []string{"access_key", "secret_key", "session_token"},
			}}}, ignore, noWait(t))
			must(t, err)
			wantSecret(t, b, "aws", c.want)
			must(t, b.Close(t.Context()))
		})
	}
}

func TestALeasedSecretMustBeCalledDynamic(t *testing.T) {
	t.Setenv("VAULT_TOKEN", "root-token")
	revoked := make(chan string, 1)
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/v1/" + mountsPath + "aws/creds/a":
			fmt.Fprint(w, `{"data": {"type": "aws", "path": "aws/"}}`)
		case "/v1/aws/creds/a":
			fmt.Fprint(w, `{"lease_id": "aws/creds/a/1", "data": {"value": "hunter2"}}`)
		default:
			revoked <- r.URL.Path
		}
	}))
	defer engine.Close()
	_, err := Open(t.Context(), Config{Address: engine.URL}, "", []plan.Credential{kv("aws/creds/a")}, ignore, noWait(t))
	wantError(t, err, `add dynamic = "read"`)
	if len(revoked) != 1 || <-revoked != "/v1/sys/leases/revoke/aws/creds/a/1" {
		t.Error("the lease was not revoked")
	}
}
