package policy

import (
	"bytes"
	"encoding/json"
	"slices"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Permission returns what the policy permits a running task, which some policy gave the plan decided.
func (p *Policy) Permission(namespace, job string, decided plan.Plan) plan.Permission {
	permission := plan.Permission{PolicyHash: p.hash, HasOperators: len(p.OperatorKeys()) > 0}
	profile, err := p.profileFor(Request{Namespace: namespace, Job: job})
	if err != nil {
		permission.Refusal = "no single profile covers the task's namespace and job"
		return permission
	}
	e := plan.Egress{
		Profile: profile.Egress, Intercept: profile.Intercept, Private: profile.Private,
		Observe: profile.Egress == nil || profile.Observe && decided.Egress.Observe,
	}
	var hosts []plan.Destination
	if profile.Egress != nil {
		hosts, e.Passthrough = slices.Clone(profile.Egress.Ceiling), profile.Egress.Passthrough
	}
	for _, had := range decided.Credentials {
		if c := p.credentials[had.Name]; slices.Contains(profile.Credentials, had.Name) && isSameSecret(c, had) {
			c.OnlyFallback = had.OnlyFallback
			permission.Credentials = append(permission.Credentials, c)
			hosts = append(hosts, c.Hosts()...)
		}
	}
	for _, host := range hosts {
		e.Allow = append(e.Allow, plan.AllowEntry{To: host})
	}
	permission.Egress = e
	return permission
}

// isSameSecret compares JSON, in which a stored plan and the policy spell an empty list alike.
func isSameSecret(a, b plan.Credential) bool {
	source := func(c plan.Credential) []byte {
		app := orZero(c.GitHubApp)
		// Each request is judged by the repositories.
		app.Repos = nil
		text, _ := json.Marshal([]any{c.Vault, c.FromEnv, c.FromFile, c.Protocol, c.SSH.User, c.OAuth, app, c.Certificate}) // nothing in them can fail
		return text
	}
	return bytes.Equal(source(a), source(b))
}
