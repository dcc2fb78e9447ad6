package gateway

import (
	"net/http"
	"slices"
	"strings"
	"time"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
)

// authorize asks the supervisor about r, whose body it may replace. If it succeeds,
// x.finish must be called.
func (x *exchange) authorize(r *http.Request) error {
	defer func() { x.head = nil }() // r.Body keeps its own reference
	req := proto.Request{Target: x.target, Method: r.Method, Overrides: overrides(r.Header), Path: r.URL.EscapedPath(), TLS: x.secure}
	if req.Path == "" {
		req.Path = "/"
	}
	credential, bound := x.plan.CredentialFor(x.target.Host, x.target.Port)
	ask := x.streams.ask
	if x.retried != nil {
		credential, bound = x.plan.Credential(x.retried.Credential)
		ask = x.retried.ask
	}
	x.scrub, x.scrubber = bound && credential.SendsSecret() || x.plan.IsFallback(x.target), x.newScrubber()
	if x.scrub {
		x.scrubber.asked = widenRange(r) // now, since the range may be signed
	}
	if bound && x.secure {
		if err := x.inspect(r, credential, &req); err != nil {
			return err
		}
	}

	decision, granted, err := ask(r.Context(), req)
	if err != nil {
		return err
	}
	x.decision, x.grant = decision, granted
	if !bound && len(decision.Secrets) > 0 {
		x.scrub, x.scrubber.secrets, x.scrubber.asked = true, &x.ownersSecrets, widenRange(r)
	}
	for _, secret := range decision.Secrets {
		x.scrubber.secrets.add(secret)
	}
	return nil
}

// foldHeaderName returns a name in lower case. CGI-style servers cannot tell an underscore in it from a hyphen.
func foldHeaderName(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "-")) }

// overrides returns the methods that a header asks the upstream to use.
func overrides(h http.Header) (methods []string) {
	for name, values := range h {
		switch foldHeaderName(name) {
		case "x-http-method-override", "x-http-method", "x-method-override":
			methods = append(methods, values...)
		}
	}
	slices.Sort(methods)
	return methods
}

// A throttled request would be allowed a little later.
type throttled struct {
	proto.Refusal
	wait time.Duration
}

func (t throttled) Unwrap() error { return t.Refusal }

// refusalIn returns nil if the decision lets its request through.
func refusalIn(decision proto.RequestDecision) error {
	switch {
	case decision.RetryAfter > 0:
		return throttled{decision.Refusal, decision.RetryAfter}
	case decision.Refusal != "":
		return decision.Refusal
	}
	return nil
}
