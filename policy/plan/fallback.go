package plan

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// A Fallback names the credential that takes a request to a model when the first is out of credit or down.
type Fallback struct {
	Credential string   `json:"credential"`
	To         Endpoint `json:"to"`
	// FromPath is the start of a request's path, which ToPath replaces.
	FromPath string `json:"from_path,omitempty"`
	ToPath   string `json:"to_path,omitempty"`
	// Models gives the fallback's names for models. Any other keeps its name.
	Models map[string]string `json:"models,omitempty"`
	// After, unless it is zero, is how long the first has to begin its reply.
	After time.Duration `json:"after_ns,omitempty"`
}

// FromFallback is followed by a credential's name in the [AllowEntry.From] of its host.
const FromFallback = "fallback "

// IsFallback reports whether the entry is there only so that a fallback can be dialled.
func (entry AllowEntry) IsFallback() bool { return strings.HasPrefix(entry.From, FromFallback) }

// Credential returns the plan's credential of that name.
func (p Plan) Credential(name string) (Credential, bool) {
	i := slices.IndexFunc(p.Credentials, func(c Credential) bool { return c.Name == name })
	if i < 0 {
		return Credential{}, false
	}
	return p.Credentials[i], true
}

// IsFallback reports whether some credential of the plan falls back to an endpoint.
func (p Plan) IsFallback(to Endpoint) bool {
	return slices.ContainsFunc(p.Credentials, func(c Credential) bool { return c.Fallback != nil && c.Fallback.To == to })
}

// WithoutFallbacks returns what the workload's own requests may reach.
func (e Egress) WithoutFallbacks() Egress {
	e.Allow = slices.DeleteFunc(slices.Clone(e.Allow), AllowEntry.IsFallback)
	return e
}

// WithoutFallbacks returns what the workload's own requests may reach now.
func (a Access) WithoutFallbacks() Access {
	a.Plan.Egress = a.Plan.Egress.WithoutFallbacks()
	return a
}

// Fallback judges whether a credential of the plan may still fall back.
func (a Access) Fallback(first Credential) Verdict {
	f := first.Fallback
	if slices.Contains(a.RevokedCredentials, f.Credential) {
		return Verdict{
			Code:   DenyRevoked,
			Reason: fmt.Sprintf("an operator has revoked credential %q, the fallback of %q", f.Credential, first.Name),
			Fix:    fmt.Sprintf("an operator can run `paddock release --credential %s`", printable.Word(f.Credential)),
		}
	}
	if a.changedPolicy() == nil {
		return Verdict{Allow: true}
	}
	now, _ := a.Redefined(first.Name)
	_, permitted := a.Redefined(f.Credential)
	if !permitted || now.Fallback == nil || now.Fallback.Credential != f.Credential || now.Fallback.To != f.To {
		return policyChanged(fmt.Sprintf("credential %q no longer falls back to %q at %s", first.Name, f.Credential, f.To))
	}
	return Verdict{Allow: true}
}

// FallbacksTo returns the verdict on a fallback to an endpoint that an earlier access allowed and this
// one does not. If there is none, it allows.
func (a Access) FallbacksTo(earlier Access, to Endpoint) Verdict {
	for _, c := range a.Plan.Credentials {
		if c.Fallback != nil && c.Fallback.To == to && earlier.Fallback(c).Allow && !a.Fallback(c).Allow {
			return a.Fallback(c)
		}
	}
	return Verdict{Allow: true}
}

// Endpoints returns those of the credential's hosts that are one port of one host.
func (c Credential) Endpoints() (all []Endpoint) {
	for _, d := range c.Hosts() {
		to := Endpoint{Host: d.name, Port: d.ports.first}
		if d.prefix.IsValid() {
			to.Host = Host(d.prefix.Addr().String())
		}
		if !d.wildcard && d.ports.first == d.ports.last {
			all = append(all, to)
		}
	}
	return all
}

// InferencePath returns how the paths begin under which the credential's hosts serve the
// APIs that providers have in common: OpenAI's, and at some of them Anthropic's.
func (c Credential) InferencePath() string {
	switch c.Provider {
	case "openrouter":
		return "/api/v1/"
	case "gemini":
		return "/v1beta/openai/"
	case "bedrock", "bedrock-api-key":
		return "/openai/v1/"
	}
	return "/v1/"
}

var bedrockHost = lazy.Regexp(`(?:^|\.)bedrock-runtime(?:-fips)?\.([a-z0-9-]+)\.`)

// BedrockRegion returns the region of one of Bedrock's hosts, or "" for any other.
func BedrockRegion(host Host) string {
	if match := bedrockHost().FindStringSubmatch(string(host)); match != nil {
		return match[1]
	}
	return ""
}
