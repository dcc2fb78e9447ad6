//go:build e2e

package nomad_test

import (
	"fmt"
	"strings"
	"testing"
)

// The job puts a token where Nomad puts Consul's, since the test bed has no Consul.
func TestConsulTokenStaysOutside(t *testing.T) {
	const token = "0c0ffee0-1111-4222-8333-444455556666"
	given := fmt.Sprintf(`
		template {
		  destination = "secrets/consul_token"
		  data        = %[1]q
		}
		env {
		  CONSUL_TOKEN      = %[1]q
		  CONSUL_HTTP_TOKEN = %[1]q
		  HEADER            = "X-Consul-Token: %[1]s"
		  CONSUL_HTTP_ADDR  = "consul.test:8500"
		}
		`, token)

	t.Run("variables are dropped", func(t *testing.T) {
		begin(t)
		e := job{script: "env", task: given}.run(t)
		wantSuccess(t, e)
		wantText(t, e.Stdout, "CONSUL_HTTP_ADDR=consul.test:8500")
		if strings.Contains(e.Stdout, token) {
			t.Errorf("the token is in the environment:\n%s", e.Stdout)
		}
	})
	checkRefusals(t, map[string]refusal{
		"in the config": {job{task: given, config: `command = "${CONSUL_TOKEN}"`}, []string{"config", "Consul token"}},
		"in a file": {
			job{task: given + fmt.Sprintf("template {\ndestination = \"local/token\"\ndata = %q\n}", token)}, []string{"/local", "Consul token"},
		},
	})
}
