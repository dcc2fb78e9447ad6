package policy

import (
	"fmt"
	"slices"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A protocol says what a credential's block may hold, if it names that protocol.
type protocol struct {
	value plan.Protocol
	// port is for hosts that give none.
	port uint16
	// settings are those of [credentialBlock.protocolSettings] that apply.
	settings []string
}

var protocols = map[string]protocol{
	"http": {plan.ProtocolHTTP, 443, []string{
		"provider", "header", "format", "basic", "query", "aws_sigv4", "inject", "methods", "paths", "approval",
		"repos", "push_branches", "graphql", "max_tokens", "budget",
		"oauth", "github_app", "fallback", "certificate", "ca_cert",
	}},

	"postgres": {plan.ProtocolPostgres, 5432, []string{"ca_cert", "database", "may_alter_role"}},

	"ssh": {plan.ProtocolSSH, 22, []string{"user", "host_keys", "host_cas", "commands", "repos", "push_branches"}},

	"tls": {plan.ProtocolTLS, 443, []string{"ca_cert", "certificate", "methods", "paths"}},
}

// protocolSettings says which of the settings that only some protocols have are in the block.
func (b credentialBlock) protocolSettings() map[string]bool {
	return map[string]bool{
		"provider": b.Provider != "", "inject": b.Inject != nil,
		"header": b.Header != "", "format": b.Format != "", "basic": b.Basic != "", "query": b.Query != "", "aws_sigv4": b.AWS,
		"methods": b.Methods != nil, "paths": b.Paths != nil, "approval": b.Approvals != nil,
		"repos": b.Repos != nil, "push_branches": b.PushBranches != nil, "graphql": b.GraphQL,
		"max_tokens": b.MaxTokens != nil, "budget": b.Budget != nil,
		"oauth": b.OAuth != nil, "github_app": b.GitHubApp != nil, "fallback": b.Fallback != nil, "certificate": b.Certificate != nil,

		"ca_cert": b.CACert != "", "database": b.Database != "", "may_alter_role": b.MayAlterRole,
		"user": b.User != "", "host_keys": b.HostKeys != nil, "host_cas": b.HostCAs != nil, "commands": b.Commands != nil,
	}
}

// parseProtocol looks the block's protocol up, and refuses the settings that would do nothing under it.
func (b credentialBlock) parseProtocol(at location) protocol {
	name := plan.Protocol(keyword(b.Protocol)).String()
	p, ok := protocols[name]
	if !ok {
		at.field("protocol").reportf("%s is not a protocol that can be brokered: choose from %s", message.Quote(b.Protocol), message.List(names(protocols)))
		return protocols["http"]
	}
	written := b.protocolSettings()
	for _, setting := range names(written) {
		if written[setting] && !slices.Contains(p.settings, setting) {
			at.field(setting).reportf("it does not apply to protocol %q: remove it, or change the credential's protocol", name)
		}
	}
	return p
}

// otherPorts are the well-known ports of servers that speak no HTTP, with what to do about each.
var otherPorts = map[string]string{
	"22":    `SSH's: the operator must add protocol = "ssh"`,
	"5432":  `PostgreSQL's: the operator must add protocol = "postgres"`,
	"6432":  `PgBouncer's: the operator must add protocol = "postgres"`,
	"1433":  "SQL Server's, whose logins cannot be brokered: the operator must remove the credential",
	"3306":  "MySQL's, whose logins cannot be brokered: the operator must remove the credential",
	"6379":  "Redis's, whose passwords cannot be brokered: the operator must remove the credential",
	"27017": "MongoDB's, whose passwords cannot be brokered: the operator must remove the credential",
}

// notHTTP returns what is wrong with a credential that is for HTTP only by default, and whose hosts seem to speak something else.
func (b credentialBlock) notHTTP(c plan.Credential) (problems []string) {
	if keyword(b.Protocol) != "" {
		return nil
	}
	for _, host := range c.Hosts() {
		_, port, _ := plan.SplitPorts(host.String())
		if fix, ok := otherPorts[port]; ok {
			problems = append(problems, fmt.Sprintf(`credential %q would be sent to %s only in HTTPS requests, but port %s is %s, or write protocol = "http" if it does serve HTTPS`, b.Name, host, port, fix))
		}
	}
	return problems
}
