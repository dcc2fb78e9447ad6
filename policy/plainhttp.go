package policy

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A secret is sent only over TLS. These checks refuse a job that would run without the one it asked for.

// plainHTTPHosts returns the entries of the block's hosts that stand for plain HTTP.
func (b credentialBlock) plainHTTPHosts() []string {
	entries := slices.Clone(b.Hosts)
	for _, block := range b.Inject {
		entries = append(entries, block.Hosts...)
	}
	return slices.DeleteFunc(entries, func(entry string) bool {
		if scheme, _, isURL := strings.Cut(keyword(entry), "://"); isURL {
			return scheme != "http" && scheme != "ws"
		}
		return !strings.HasSuffix(strings.TrimSuffix(keyword(entry), "/"), ":80")
	})
}

// notTLS returns what is wrong with a credential that is bound to plain HTTP.
func (b credentialBlock) notTLS() (problems []string) {
	for _, entry := range b.plainHTTPHosts() {
		host, _ := plan.ParseDestination(entry) // a bad one is reported with the rest of the block
		problems = append(problems, fmt.Sprintf("credential %q is bound to plain HTTP, and a secret is sent only over TLS: the host must serve HTTPS, "+
			"and the operator must replace %s in the credential's hosts with %q", b.Name, message.Quote(entry), host.WithoutPorts().WithDefaultHTTPSPort()))
	}
	return problems
}

// checkUsable refuses a credential that its hosts could never get. The policy itself
// still loads, so that its other jobs run.
func (d decision) checkUsable(at location, name string) {
	for _, problem := range d.policy.unusable[name] {
		at.reportf("%s", problem)
	}
}

// checkURLsGetCredentials refuses the job's http:// URLs whose hosts have one of its credentials.
func (d decision) checkURLsGetCredentials(p plan.Plan) {
	if p.Workspace != nil {
		checkGetsCredential(d.at.field("workspace").field("git"), p, "", p.Workspace.Git)
	}
	for at, entry := range each(d.at.field("egress").field("mirrors"), orZero(d.req.Spec.Egress).Mirrors) {
		kind, address, _ := strings.Cut(entry, "=")
		checkGetsCredential(at, p, kind+"=", strings.TrimSpace(address))
	}
}

// checkGetsCredential checks the URL of a setting that is written with a prefix before it.
func checkGetsCredential(at location, p plan.Plan, prefix, address string) {
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "http" || u.User != nil || u.RawQuery != "" {
		return // the setting's own check refuses the bad ones, without quoting a password
	}
	u.Scheme, u.Host = "https", strings.TrimSuffix(u.Host, ":80")
	host, _ := plan.ParseHost(u.Hostname())                       // a bad host has no credential,
	port, _ := strconv.ParseUint(cmp.Or(u.Port(), "443"), 10, 16) // and nor has a bad port
	if c, bound := p.CredentialFor(host, uint16(port)); bound {
		at.reportf("credential %q is sent only over TLS, so this would go without it: write %q", c.Name, prefix+u.String())
	}
}
