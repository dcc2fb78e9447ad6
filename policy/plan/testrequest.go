package plan

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
)

// A TestRequest is a request or a connection that a workload might attempt.
type TestRequest struct {
	To Endpoint
	// Method and Path are empty for a connection that need not carry HTTP.
	Method, Path string
	TLS          bool
}

// ParseTestRequest reads "[METHOD] URL", or "HOST:PORT" for a bare connection.
func ParseTestRequest(s string) (TestRequest, error) {
	fail := func(why any) (TestRequest, error) {
		return TestRequest{}, fmt.Errorf(`%s: %v: write "https://HOST/PATH", perhaps after a method, or "HOST:PORT"`, message.Quote(s), why)
	}
	words, method := strings.Fields(s), ""
	if len(words) == 2 {
		method, words = strings.ToUpper(words[0]), words[1:]
	}
	if len(words) != 1 || method != "" && !syntax.Method.MatchString(method) {
		return fail("it is not one URL")
	}
	target := words[0]
	if !strings.Contains(target, "://") {
		target = "//" + target
	}
	u, err := url.Parse(target)
	if err != nil {
		return fail("it is not a valid URL")
	}

	var p TestRequest
	webPort := map[string]string{"http": "80", "https": "443"}[u.Scheme]
	switch {
	case webPort != "":
		p = TestRequest{Method: cmp.Or(method, "GET"), Path: cmp.Or(u.EscapedPath(), "/"), TLS: u.Scheme == "https"}
	case method != "" || u.Scheme == "" && u.Path != "":
		return fail("a request needs http:// or https://")
	}
	port, err := strconv.ParseUint(cmp.Or(u.Port(), webPort), 10, 16)
	if err != nil || port == 0 {
		return fail("it needs a port from 1 to 65535")
	}
	p.To.Port = uint16(port)
	p.To.Host, err = parseHost(u.Hostname())
	if err != nil {
		return fail(err)
	}
	return p, nil
}

func (p TestRequest) String() string {
	switch {
	case p.Method == "":
		return p.To.String()
	case p.TLS:
		return fmt.Sprintf("%s https://%s%s", p.Method, strings.TrimSuffix(p.To.String(), ":443"), p.Path)
	}
	return fmt.Sprintf("%s http://%s%s", p.Method, strings.TrimSuffix(p.To.String(), ":80"), p.Path)
}

// Try judges a test request by the checks that a sandbox's traffic goes through, as far as
// they can be made with no network: no name is resolved and no budget is spent.
func (p Plan) Try(req TestRequest) Verdict {
	to := req.To
	c, bound := p.CredentialFor(to.Host, to.Port)
	if req.Method == "" {
		v := p.Egress.Connect(to.Host, to.Port)
		if v.Allow && c.Protocol != ProtocolHTTP {
			v.Reason += fmt.Sprintf("; it must speak %s, and gets credential %q", c.Protocol, c.Name)
		} else if v.Intercept {
			v.Reason += "; it must carry HTTP, and each request is judged"
		}
		return v
	}
	v := p.Egress.Request(to.Host, to.Port, req.Method, req.Path)
	if v.Allow && (c.Protocol == ProtocolPostgres || c.Protocol == ProtocolSSH) {
		return Verdict{Code: DenyProtocol, Reason: fmt.Sprintf("%s takes only %s, for credential %q", to, c.Protocol, c.Name), Fix: "use a client of that protocol"}
	}
	if v.Allow && req.TLS && !v.Inspect {
		v.Reason += "; its TLS is not inspected"
	}
	if !v.Allow || !bound || !req.TLS {
		return v
	}
	if scope := c.Request(to, req.Method, req.Path); !scope.Allow {
		return scope
	}
	v.Reason += fmt.Sprintf("; it gets credential %q", c.Name)
	if c.ChecksPush(req.Path) {
		v.Reason += ", if it pushes only to " + message.List(c.Forge.PushBranches)
	}
	if c.ChecksGraphQL(req.Path) {
		v.Reason += ", if the credential permits its mutations"
	}
	if a, ok := c.ApprovalFor([]string{req.Method}, req.Path); ok {
		v.Reason += ", once it is approved by one of " + message.List(slices.Sorted(maps.Keys(a.Approvers)))
	}
	return v
}
