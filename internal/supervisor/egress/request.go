package egress

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A call is one HTTP request, from the gateway's question to its last report.
type call struct {
	*gatewayHandler
	gateway.Request
	stream   *callStream
	event    record.Event
	budget   *credentialBudget // nil unless a credential goes with it
	reserved reservation
	// token is the exchanged one that it was sent with, if any.
	token string
	// first is the call in whose place this one goes to a fallback, or nil.
	first *call
}

// serveRequests decides on the HTTP requests of one stream, each in its turn.
func (h *gatewayHandler) serveRequests(ctx context.Context, req gateway.Request, stream *wire.Stream) error {
	requestCtx, withdraw := context.WithCancel(ctx)
	defer withdraw()
	calls := &callStream{Stream: stream, withdraw: withdraw}
	for more := true; more; req, more = calls.nextRequest() {
		if !h.Budgets.calls.TryAcquire(1) {
			return wire.Ended.Errorf("the sandbox has ended")
		}
		c := &call{gatewayHandler: h, Request: req, stream: calls}
		err := c.serve(ctx, requestCtx)
		h.Budgets.calls.Release(1)
		if err != nil {
			return err
		}
	}
	return nil
}

// serve answers the gateway about the call. Once that is granted it is recorded, whatever the
// gateway does or fails to do next. RequestCtx ends if the request is withdrawn.
func (c *call) serve(ctx, requestCtx context.Context) error {
	h, stream := c.gatewayHandler, c.stream
	decision, err := c.decide(requestCtx)
	if d, ok := errors.AsType[denial](err); ok {
		h.recordDenial(ctx, c.event, d)
		return stream.Send(gateway.RequestDecision{Refusal: gateway.Refusal(d.reason), RetryAfter: d.retryAfter})
	}
	c.event.Type = record.TypeHTTP
	if err != nil {
		c.event.Status, c.event.Reason = http.StatusBadGateway, err.Error()
		h.sanitizeAndLog(c.event)
		return err
	}
	var last gateway.Report
	if err := stream.Send(decision); err != nil {
		c.reserved.cancel()
	} else {
		last = c.applyReports()
	}
	switch {
	case last.Withdrawn && c.Turn: // there is nothing to record
		return stream.Send(wire.None{})
	case c.wantsFallback(last):
		return c.fallBack(ctx, requestCtx, last)
	case last.Status == http.StatusUnauthorized && c.token != "":
		c.Reject(ctx, c.event.Credential, c.token)
	}
	if c.event.Status < 100 || c.event.Status > 999 {
		c.event.Status, c.event.Reason = 0, "no reply was reported"
	}
	h.sanitizeAndLog(c.event)
	return stream.Send(wire.None{})
}

func (c *call) decide(ctx context.Context) (decision gateway.RequestDecision, err error) {
	c.event, err = netEvent(c.Target)
	c.event.Method, c.event.Path = c.Method, c.Path
	if err != nil {
		return decision, err
	}
	credential, bound, err := c.findCredential()
	if err != nil {
		return decision, err
	}
	if c.RepoNameLookup {
		return decision, c.decideRepoNameLookup(ctx, credential, bound)
	}
	for _, method := range c.Methods() {
		if err := enforce(c.Access.get().Request(c.Target, method, c.Path)); err != nil {
			return decision, err
		}
	}
	if !bound {
		return c.addOwnersHeaders(), nil
	}
	if c.TLS && credential.PresentsCertificate() {
		c.event.Credential = credential.Name
	}
	if !c.TLS || c.asksForEcho() && credential.HasSource() || credential.Protocol != plan.ProtocolHTTP {
		// It gets no secret, but could carry a key of the workload's own to any path.
		return decision, c.checkScope(credential)
	}

	c.event.Credential = credential.Name
	if err := c.checkScope(credential); err != nil {
		return decision, err
	}
	if err := c.admit(ctx, credential); err != nil || c.Turn || !credential.HasSource() {
		return decision, err
	}
	decision, err = c.injectSecret(ctx, credential)
	if err != nil {
		c.reserved.cancel()
		return decision, fmt.Errorf("credential %q is not available: %w", credential.Name, err)
	}
	return decision, nil
}

var repositoryByID = lazy.Regexp(`^/repositories/\d{1,20}$`)

// decideRepoNameLookup counts the gateway's look-up of a GitHub repository's name. Rules do not
// apply to it, so it gets no secret: the gateway uses that of the redirected request.
func (c *call) decideRepoNameLookup(ctx context.Context, credential plan.Credential, bound bool) error {
	prefix, isGitHub := c.Plan.GitHubAPIAt(c.Target)
	path, inAPI := strings.CutPrefix(c.Path, prefix)
	if !isGitHub || !inAPI || c.Method != http.MethodGet || !repositoryByID.MatchString(path) {
		return denyf(plan.DenyGatewayFault, "the gateway may look up only the names of GitHub's repositories")
	}
	if err := enforce(c.Access.get().Connect(c.Target)); err != nil || !bound {
		return err
	}
	c.event.Credential = credential.Name
	return c.admit(ctx, credential)
}

// asksForEcho reports whether the upstream would send the request back. TRACK is IIS's TRACE.
func (c *call) asksForEcho() bool {
	return slices.ContainsFunc(c.Methods(), func(m string) bool {
		return strings.EqualFold(m, http.MethodTrace) || strings.EqualFold(m, "TRACK")
	})
}

// checkScope returns a denial unless the credential is for this request, in the plan and in the current policy.
func (c *call) checkScope(credential plan.Credential) error {
	if err := c.checkScopeOf(credential); err != nil {
		return err
	}
	now, changed := c.Access.get().Redefined(credential.Name)
	if !changed {
		return nil
	}
	mayMoveBranch := func(as plan.Credential) bool {
		return as.ChecksPush(c.Path) || as.ChecksQuickActions(c.Target.Host, c.Methods(), c.Path)
	}
	if mayMoveBranch(now) && !mayMoveBranch(credential) {
		return denyForNewPushLimit(now)
	}
	return c.checkScopeOf(now)
}

// denyForNewPushLimit refuses what the gateway has not looked into, since it goes by the plan.
func denyForNewPushLimit(c plan.Credential) error {
	return denyf(plan.DenyPolicyChanged, "credential %q has been given push_branches since the task started, and this cannot be checked against them; restart the task", c.Name)
}

// approvalRule returns the rule by which the request needs approval, if it does. The current
// policy's comes first, so that an approver whom that has dropped no longer decides.
func (c *call) approvalRule(credential plan.Credential) (rule plan.Approval, marked bool) {
	now, _ := c.Access.get().Redefined(credential.Name)
	credential.Approvals = slices.Concat(now.Approvals, credential.Approvals)
	return credential.ApprovalFor(c.Methods(), c.Path)
}

func (c *call) checkScopeOf(credential plan.Credential) error {
	for _, method := range c.Methods() {
		if err := enforce(credential.Request(c.Target, method, c.Path)); err != nil {
			return err
		}
	}
	if credential.ChecksGraphQL(c.Path) {
		return c.checkMutations(credential)
	}
	if !credential.ChecksPush(c.Path) {
		return nil
	}
	if c.Push == nil {
		return denyf(plan.DenyGatewayFault, "the gateway did not say which refs this push changes")
	}
	return checkPush(credential, *c.Push)
}

// checkPush returns a denial unless a credential that limits pushes permits all of this one.
func checkPush(credential plan.Credential, push gateway.Push) error {
	for _, ref := range push.Refs {
		if err := enforce(credential.Push(ref)); err != nil {
			return err
		}
	}
	for _, option := range push.Options {
		if err := enforce(credential.PushOption(option)); err != nil {
			return err
		}
	}
	return nil
}

func (c *call) checkMutations(credential plan.Credential) error {
	if c.GraphQL == nil {
		return denyf(plan.DenyUninspectable, "only a POST to GraphQL over HTTPS can be checked; send it that way")
	}
	for _, name := range c.GraphQL.Mutations {
		if err := enforce(credential.Mutation(name)); err != nil {
			return err
		}
	}
	return nil
}

// awaitApproval returns a denial if the request needs approval and does not get it.
func (c *call) awaitApproval(ctx context.Context, credential plan.Credential) error {
	rule, marked := c.approvalRule(credential)
	if !marked {
		return nil
	}
	if _, planned := credential.ApprovalFor(c.Methods(), c.Path); !planned {
		c.Partial = true // the gateway knows only the plan, and has read none of the body
	}
	url := "https://" + strings.TrimSuffix(c.Target.String(), ":443") + c.Path
	if c.Query != "" {
		url += "?" + c.Query
	}
	ticket, err := c.Approvals.Submit(control.ApprovalRequest{
		Task: c.Task, Credential: credential.Name, Methods: c.Methods(), URL: url, Body: c.Body, Partial: c.Partial,
	}, rule)
	if err != nil {
		return denyf(plan.DenyApprovalLimit, "%v", err)
	}
	c.event.Approval = ticket.ID()
	event := c.event
	event.Type, event.Reason = record.TypeApproval, "waits for "+strings.Join(ticket.Approvers, " or ")
	c.sanitizeAndLog(event)
	c.stream.sendPending()

	outcome := ticket.Wait(ctx)
	event.Verdict, event.Approver, event.Reason = record.Allow, outcome.Approver, outcome.Reason
	if !outcome.Approved {
		event.Verdict, event.Code = record.Deny, plan.DenyNotApproved
	}
	c.sanitizeAndLog(event)
	if !outcome.Approved {
		return denyf(plan.DenyNotApproved, "credential %q needs approval for this request, and %s; only %s can approve it", credential.Name, outcome.Reason, strings.Join(ticket.Approvers, " or "))
	}
	return nil
}

// injectSecret fetches a credential's secret, and says how the request must carry it.
func (c *call) injectSecret(ctx context.Context, credential plan.Credential) (gateway.RequestDecision, error) {
	secret, err := c.Secret(ctx, credential.Name)
	if err != nil {
		c.event.Fault = ctx.Err() == nil // or else the workload has withdrawn its request
		return gateway.RequestDecision{}, err
	}
	if credential.IsExchanged() {
		c.token = secret
	}
	injection := credential.InjectionAt(c.Target, c.Path)
	decision, err := inject(ctx, injection, secret, c.Request)
	c.event.Fault = err != nil && !errors.Is(err, errUnsignable)
	if err == nil {
		replaceBearer(decision.Header, credential.Provider, c.Path)
	}
	return decision, err
}
