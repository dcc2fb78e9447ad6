//go:build e2e

package egress_test

import (
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

func TestLearningAnAllowList(t *testing.T) {
	isolation := hostSide(t)
	website(t, testbed.Internet, "web.test")
	must(t, testbed.Internet.Host(t, "api.test").ServeHTTP(8080, greeting("api.test")))
	unused, private := website(t, testbed.Internet, "unused.test"), website(t, testbed.Local, "private.test")
	const work = curl + "https://web.test && " + curl + "http://api.test:8080"

	observed := start(t, isolation, curlImage(t), "--observe")
	observed.ok(t, work, "hello from web.test", "hello from api.test")
	observed.fails(t, curl+"https://private.test", "403", "a private address")
	observed.fails(t, curl+"--connect-to ::web.test https://unused.test", "403")
	observed.ok(t, "cat /run/paddock/policy.md", "Any public host")
	observed.stop()

	block := onHost(t, "", testbed.Paddock(t), "policy", "suggest", observed.record)
	wantText(t, block,
		"what refused them:\n#   deny private.test:443",
		"tried there:\n#   deny web.test:443: the TLS hello is for \"unused.test\"",
		"allow = [\n    \"api.test:8080\",\n    \"web.test\",\n  ]")

	enforced := start(t, isolation, curlImage(t), "--config", writeTemp(t, block))
	enforced.ok(t, work, "hello from web.test", "hello from api.test")
	enforced.fails(t, curl+"https://unused.test", "403")
	enforced.stop()
	wantText(t, onHost(t, "", testbed.Paddock(t), "policy", "suggest", observed.record, enforced.record), `    "unused.test",`)
	wantUntouched(t, unused)
	wantUntouched(t, private)
}
