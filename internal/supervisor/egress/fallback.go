package egress

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// findCredential returns the credential that goes with the call, if one does.
func (c *call) findCredential() (_ plan.Credential, bound bool, err error) {
	if c.first == nil {
		credential, bound := c.Plan.CredentialFor(c.Target.Host, c.Target.Port)
		if c.Plan.IsFallback(c.Target) {
			err = enforce(c.Access.get().WithoutFallbacks().Connect(c.Target))
		}
		return credential, bound, err
	}
	fallback := c.first.budget.Fallback
	c.event.Credential, c.event.FallbackFor = fallback.Credential, c.first.event.Credential
	if c.Target != fallback.To || c.Method != http.MethodPost || !c.TLS || c.Turn || c.Begun || c.RepoNameLookup {
		return plan.Credential{}, false, denyf(plan.DenyGatewayFault, "the gateway asked for a fallback that is not the credential's")
	}
	credential, bound := c.Plan.Credential(fallback.Credential)
	return credential, bound, enforce(c.Access.get().Fallback(c.first.budget.Credential))
}

// wantsFallback reports whether a report ends the call with one that its credential has.
func (c *call) wantsFallback(report gateway.Report) bool {
	return report.Fallback != nil && c.first == nil && !c.Turn && c.budget != nil && c.budget.Fallback != nil
}

// fallBack records the call as failed, and serves the request that takes its place. The call keeps
// its reservation meanwhile: what the fallback uses counts against the budgets of both.
func (c *call) fallBack(ctx, requestCtx context.Context, report gateway.Report) error {
	c.event.Status, c.event.ModelUse = min(max(report.Status, 100), 999), report.Usage.Or(c.Reserve)
	c.event.Reason = fmt.Sprintf("it is %.20s, so the request goes to credential %s", report.Outage, c.budget.Fallback.Credential)
	c.sanitizeAndLog(c.event)
	second := &call{gatewayHandler: c.gatewayHandler, Request: *report.Fallback, stream: c.stream, first: c}
	c.stream.watch()      // the gateway takes it to be pending
	defer c.settleWith(0) // if the fallback is refused
	return second.serve(ctx, requestCtx)
}

// settleWith settles a call that has fallen back, with what its fallback used. Only the first time counts.
func (c *call) settleWith(fallbackTokens int) {
	c.reserved.settle(c.event.ModelUse.Tokens() + fallbackTokens)
	c.reserved = nil
}

// without returns the budget less the accounts of another, such as a batch's, which covers both.
func (b *credentialBudget) without(other *credentialBudget) *credentialBudget {
	rest := *b
	rest.accounts = slices.DeleteFunc(slices.Clone(b.accounts), func(a *account) bool { return slices.Contains(other.accounts, a) })
	return &rest
}
