package egress

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/ledger"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A nightlyRun is one allocation of a job that may use 1,000 tokens each time that it is run.
type nightlyRun struct {
	*testing.T
	host    sandbox.Host
	config  sandbox.Config
	budgets *budgets
}

func startNightly(t *testing.T, host sandbox.Host, alloc string, change func(*sandbox.Config)) nightlyRun {
	t.Helper()
	c := sandbox.Config{ID: alloc, Labels: map[string]string{record.LabelAlloc: alloc}}
	c.Payer = plan.Payer{Namespace: "default", Task: "nightly", Alloc: alloc}
	c.Plan.Credentials = []plan.Credential{{Name: "model", MaxTokens: 1000}}
	if change != nil {
		change(&c)
	}
	r := nightlyRun{t, host, c, newBudgets(c.Plan, c.Payer, ledger.InDir(host.LedgerDir()), nil)}
	equal(t, "opening the budgets", r.budgets.open(t.Context(), host, c), nil)
	return r
}

// spend uses up to so many tokens, and returns how many it got.
func (r nightlyRun) spend(most int) (got int) {
	account := r.budgets.accounts[0]
	for ; got < most; got += 200 {
		id, err := account.Reserve(r.Context(), 200, func() {})
		if errors.As(err, new(ledger.ExhaustedError)) {
			break
		}
		account.Settle(must(id, err), 200)
	}
	return got
}

func (r nightlyRun) end() { equal(r.T, "ending the budgets", r.budgets.end(r.Context()), nil) }

// leave ends the run, and returns what makes another go on from it.
func (r nightlyRun) leave(fromSnapshot string) func(*sandbox.Config) {
	equal(r.T, "settling", r.budgets.accounts[0].Sync(r.Context()), nil)
	shares := must(r.budgets.give(r.Context(), r.host, r.config.Payer, r.config.ID, r.config.ID))
	r.end()
	return func(c *sandbox.Config) {
		c.Move, c.Plan.Storage.Snapshot = &snapshot.Move{Used: snapshot.Used{Accounts: shares}}, fromSnapshot
	}
}

func TestAMoveKeepsTheRunsOfAJobApart(t *testing.T) {
	for base, fromSnapshot := range map[string]string{"image": "", "snapshot": plan.MovePrefix + "a"} {
		t.Run(base, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				a, b := sandbox.Host{StateDir: t.TempDir()}, sandbox.Host{StateDir: t.TempDir()}
				monday := startNightly(t, b, "monday", nil)
				monday.spend(1000)
				monday.end()

				time.Sleep(24 * time.Hour)
				tuesday := startNightly(t, a, "tuesday", nil)
				tuesday.spend(200)
				moved := startNightly(t, b, "moved", tuesday.leave(fromSnapshot))
				equal(t, "the tokens left after the move", moved.spend(2000), 800)
				moved.end()

				time.Sleep(24 * time.Hour)
				equal(t, "the next run's tokens", startNightly(t, b, "wednesday", nil).spend(2000), 1000)
			})
		})
	}
}

func TestAMovedForkDoesNotEndItsOriginalsRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := sandbox.Host{StateDir: t.TempDir()}, sandbox.Host{StateDir: t.TempDir()}
		original := startNightly(t, a, "original", nil)
		arrive := original.leave(plan.MovePrefix + "a")
		fork := startNightly(t, b, "fork", func(c *sandbox.Config) { arrive(c); c.Payer = original.config.Payer })
		equal(t, "the fork's tokens", fork.spend(2000), 1000)
		fork.end()
		time.Sleep(24 * time.Hour)
		equal(t, "the tokens of the original's replacement", startNightly(t, b, "replacement", nil).spend(2000), 0)
	})
}
