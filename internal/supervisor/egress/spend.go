package egress

import (
	"context"
	"errors"
	"net/http"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// reserve counts the call against its credential's budgets.
func (c *call) reserve(ctx context.Context) error {
	if !c.budget.Metered {
		c.Reserve = summary.ModelUsage{}
	}
	var err error
	c.reserved, err = c.budget.reserve(ctx, c.Request, sync.OnceFunc(c.stream.sendPending))
	_, denied := errors.AsType[denial](err)
	switch {
	case err == nil:
		return nil
	case c.Begun: // the upstream is at work, whatever we say
		c.settle(summary.ModelUsage{Estimated: true})
		spent := c.event
		spent.Type, spent.Status = record.TypeHTTP, http.StatusOK
		c.sanitizeAndLog(spent)
		c.event.ModelUse = summary.ModelUsage{}
	case !denied && ctx.Err() != nil:
		return errors.New("it was withdrawn while it waited for its budget")
	}
	c.event.Fault = !denied
	return err
}

// admit passes the call through its credential's rate, approval and budgets.
func (c *call) admit(ctx context.Context, credential plan.Credential) error {
	c.budget = c.Budgets.byCredential[credential.Name]
	if c.first != nil {
		c.budget = c.budget.without(c.first.budget)
	}
	if !c.Begun {
		if err := c.budget.checkRate(); err != nil {
			return err
		}
	}
	if err := c.reserve(ctx); err != nil {
		return err
	}
	if _, marked := c.approvalRule(credential); !marked || c.Turn || c.RepoNameLookup {
		return nil
	}
	// Nobody is asked to approve what the budget would refuse, and nobody else waits for the answer.
	c.reserved.cancel()
	if err := c.awaitApproval(ctx, credential); err != nil {
		return err
	}
	return c.reserve(ctx)
}

// applyReports takes the gateway's reports, answers all but the last, and returns that.
// It settles the call, unless that goes to its fallback.
func (c *call) applyReports() (last gateway.Report) {
	used := summary.ModelUsage{Estimated: true}
	for {
		report, ok := c.stream.nextReport()
		if !ok {
			break
		}
		last = report
		if report.Withdrawn && c.Turn {
			c.reserved.cancel()
			return last
		}
		if c.wantsFallback(report) {
			return last
		}
		c.event.Status, c.event.Package, used = report.Status, report.Package, report.Usage
		if report.Deferred {
			c.reserved.deferSettlement()
		}
		if !report.More || c.stream.Send(wire.None{}) != nil {
			break
		}
	}
	c.settle(used)
	return last
}

// settle charges what the call used. Where that is not known, it keeps what was reserved.
func (c *call) settle(used summary.ModelUsage) {
	if c.budget != nil && c.budget.Metered {
		c.event.ModelUse = used.Or(c.Reserve)
	}
	c.reserved.settle(c.event.ModelUse.Tokens())
	if c.first != nil {
		c.first.settleWith(c.event.ModelUse.Tokens())
	}
}
