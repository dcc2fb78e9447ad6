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
