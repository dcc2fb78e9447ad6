package egress

import (
	"net/http"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestDenialsHaveTheCodeOfTheirCause(t *testing.T) {
	const rule = `egress {
		rule {
			host  = "a.test"
			paths = ["/open/**"]
		}
	}`
	for _, c := range []struct {
		want    plan.DenialCode
		options options
		url     string
		headers []string
	}{
		{plan.DenyNotAllowed, allow("b.test"), "http://a.test/", nil},
		{plan.DenyListed, options{job: `egress { deny = ["a.test"] }`}, "http://a.test/", nil},
		{plan.DenyPrivateAddress, options{job: allow("127.0.0.1").job, publicOnly: true}, "http://127.0.0.1/", nil},
		{plan.DenyNoRule, options{job: rule}, "https://a.test/closed", nil},
		{plan.DenyAmbiguousPath, options{job: rule}, "https://a.test/open/%2e%2e/closed", nil},
		{plan.DenyHostMismatch, options{job: rule}, "https://a.test/open/", []string{"Host", "b.test"}},
		{plan.DenyProtocol, options{job: rule}, "https://a.test/open/", []string{"Connection", "upgrade", "Upgrade", "irc"}},
		{plan.DenyCredentialScope, withCredential("a.test", `paths = ["/open"]`), "https://a.test/closed", nil},
		{plan.DenyUninspectable, withCredential("a.test", `aws_sigv4 = true`), "https://a.test/", nil},
	} {
		t.Run(string(c.want), func(t *testing.T) {
			s := start(t, c.options)
			s.get(c.url, c.headers...).want(http.StatusForbidden)
			equal(t, "code", s.recorded(isDenial)[0].Code, c.want)
		})
	}
}

func TestUnknownCodeFromTheGatewayIsNotRecorded(t *testing.T) {
	s, cfg := newSandbox(t, options{})
	must(must(newGatewayHandler(cfg)).serveDeny(t.Context(), gateway.Denial{Code: "made_up"}))
	equal(t, "code", s.recorded(isDenial)[0].Code, plan.DenyGatewayFault)
}
