package policy

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

type fallbackBlock struct {
	Credential string            `hcl:"credential"`
	Models     map[string]string `hcl:"models,optional"`
	BasePath   string            `hcl:"base_path,optional"`
	After      string            `hcl:"after,optional"`
}

var (
	// modelName is short enough for the gateway to keep whole, and needs no escapes in JSON.
	modelName = lazy.Regexp(`^[\w.:/@+~\[\]-]{1,127}$`)
	basePath  = lazy.Regexp(`^(?:/[\w-][\w.-]*)*/$`)
)

// linkFallbacks completes the credentials that have a fallback, once all the files' credentials are known.
func (p *Policy) linkFallbacks(at location, blocks []credentialBlock) {
	for at, b := range each(at.field("credential"), blocks) {
		if b.Fallback == nil {
			continue
		}
		c := p.credentials[b.Name]
		c.Fallback = b.Fallback.parse(at.field("fallback"), c, p.credentials)
		p.credentials[b.Name] = c
	}
}

func (b fallbackBlock) parse(at location, first plan.Credential, defined map[string]plan.Credential) *plan.Fallback {
	f := &plan.Fallback{Credential: strings.TrimSpace(b.Credential), Models: b.Models}
	second, ok := defined[f.Credential]
	endpoints, name := second.Endpoints(), at.field("credential")
	switch {
	case !ok:
		name.reportf("no credential block is named %s; the policy defines %s", message.Quote(b.Credential), message.List(names(defined)))
	case !first.Metered || !second.Metered:
		at.reportf("both credentials must be for models: give each a model's provider, or max_tokens")
	case second.Fallback != nil:
		name.reportf("%q has a fallback of its own, and a request is tried at most twice: name one that has none", second.Name)
	case second.Certificate != nil:
		name.reportf("%q has a client certificate, which a fallback cannot have", second.Name)
	case len(endpoints) == 0:
		name.reportf("%q has only wildcards among its hosts, so there is none to send requests to: name one there", second.Name)
	case second.SignsForAWS() && plan.BedrockRegion(endpoints[0].Host) == "":
		name.reportf("%q signs for AWS, and its first host names no region of Bedrock to sign for", second.Name)
	default:
		f.To = endpoints[0]
	}

	if b.BasePath != "" || first.InferencePath() != second.InferencePath() {
		f.FromPath, f.ToPath = first.InferencePath(), strings.TrimSuffix(cmp.Or(b.BasePath, second.InferencePath()), "/")+"/"
		if !basePath.MatchString(f.ToPath) {
			at.field("base_path").reportf(`%s is not a path: write what stands for %s at the fallback, such as "/openai/v1/"`, message.Quote(b.BasePath), f.FromPath)
		}
	}
	for _, model := range names(b.Models) {
		if !modelName.MatchString(model) || !modelName.MatchString(b.Models[model]) {
			at.field("models").reportf(`%s = %s is not two models' names, as in { "gpt-4.1" = "openai/gpt-4.1" }`, message.Quote(model), message.Quote(b.Models[model]))
		}
	}
	if b.After != "" {
		var err error
		f.After, err = plan.ParseDuration(b.After)
		at.field("after").report(err)
		if err == nil && f.After < time.Second {
			at.field("after").reportf("it must be at least 1s; leave it out to wait as long as the client does")
		}
	}
	return f
}

// withFallbacks adds the fallbacks of a task's credentials. One that the profile does not permit is not used.
func (p *Policy) withFallbacks(profile *profile, asked []plan.Credential) []plan.Credential {
	all := slices.Clone(asked)
	for i, c := range asked {
		switch {
		case c.Fallback == nil, slices.ContainsFunc(all, func(other plan.Credential) bool { return other.Name == c.Fallback.Credential }):
		case slices.Contains(profile.Credentials, c.Fallback.Credential):
			second := p.credentials[c.Fallback.Credential]
			second.OnlyFallback = true
			all = append(all, second)
		default:
			all[i].Fallback = nil
		}
	}
	return all
}

// allowFallbacks lets the gateway dial each fallback. Those hosts are intercepted, so
// that the workload's own requests to them can be refused.
func allowFallbacks(e *plan.Egress, credentials []plan.Credential) {
	for _, c := range credentials {
		if c.Fallback != nil {
			host := plan.DestinationOf(c.Fallback.To.Host).WithDefaultPort(c.Fallback.To.Port)
			e.Allow = append(e.Allow, plan.AllowEntry{To: host, From: plan.FromFallback + c.Fallback.Credential})
			e.Intercept = append(e.Intercept, host)
		}
	}
}
