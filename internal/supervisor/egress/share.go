package egress

import (
	"context"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/ledger"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Shares are the parts of a node's accounts that move with a sandbox, by the names of the accounts.
type Shares = map[string]plan.BudgetShare

// GiveShares sets aside the shares of a saved sandbox that is to go to another node. It has them back if it resumes here.
func GiveShares(ctx context.Context, host sandbox.Host, saved *snapshot.Manifest) (Shares, error) {
	return newBudgets(saved.Plan, saved.Payer, ledger.InDir(host.LedgerDir()), nil).give(ctx, host, saved.Payer, saved.Sandbox, saved.ID)
}

// ReceiveShares adds the shares of a sandbox that has come from another node to this one's ledger.
func ReceiveShares(ctx context.Context, host sandbox.Host, namespace string, shares Shares) error {
	return withShares(ctx, host, namespace, shares, (*ledger.Account).Receive)
}

// ForgoShares undoes [ReceiveShares], for a sandbox that did not start.
func ForgoShares(ctx context.Context, host sandbox.Host, namespace string, shares Shares) error {
	return withShares(ctx, host, namespace, shares, (*ledger.Account).Forgo)
}

func withShares(ctx context.Context, host sandbox.Host, namespace string, shares Shares, do func(*ledger.Account, context.Context, plan.BudgetShare) error) error {
	for name, share := range shares {
		account := ledger.Open(ledger.Terms{Store: ledger.InDir(host.LedgerDir()), Namespace: namespace, Name: name})
		if err := do(account, ctx, share); err != nil {
			return fmt.Errorf("move the task's budgets in the ledger: %w", err)
		}
	}
	return nil
}

// ReclaimShares takes back those that [Service.AddUsage] has set aside, for a sandbox that stays.
func (s *Service) ReclaimShares(ctx context.Context) error {
	return s.budgets.reclaim(ctx, s.config.ID)
}

// give sets aside a sandbox's shares of the accounts that another node cannot see.
func (all *budgets) give(ctx context.Context, host sandbox.Host, payer plan.Payer, sandboxID, holder string) (Shares, error) {
	if len(all.onNode) == 0 {
		return nil, nil
	}
	shares, among := Shares{}, countSharers(host, payer, sandboxID)
	for _, a := range all.onNode {
		share, err := a.Give(ctx, holder, among)
		if err != nil {
			return nil, fmt.Errorf("divide the task's budgets in the ledger: %w", err)
		}
		shares[a.Name] = share
	}
	return shares, nil
}

func (all *budgets) reclaim(ctx context.Context, holder string) error {
	for _, a := range all.onNode {
		if err := a.Reclaim(ctx, holder); err != nil {
			return fmt.Errorf("restore the task's budgets in the ledger: %w", err)
		}
	}
	return nil
}

// open begins a sandbox's use of its accounts, with the shares that it has brought or was about to take away.
func (all *budgets) open(ctx context.Context, host sandbox.Host, c sandbox.Config) error {
	for _, a := range all.accounts {
		a.Arriving = c.Move != nil
	}
	// A task that has moved may start from a snapshot, as a fork does, but its allocation is its own.
	if c.Move != nil && c.Payer.Alloc == c.Labels[record.LabelAlloc] {
		for _, a := range all.ofTask {
			a.alloc = c.Payer.Alloc
		}
	}
	if c.From != nil && c.SnapshotRef(c.From.Name).IsPaused() {
		if err := all.reclaim(ctx, c.From.ID); err != nil {
			return err
		}
	}
	if err := ReceiveShares(ctx, host, c.Payer.Namespace, c.Used().Accounts); err != nil {
		return err
	}
	return all.begin(ctx)
}

// countSharers counts a sandbox, and the others of its node that draw on its accounts: running or saved, but not moving away.
func countSharers(host sandbox.Host, payer plan.Payer, sandboxID string) int {
	isSharer := func(p plan.Payer) bool {
		return p.Namespace == payer.Namespace && (p.Task == payer.Task || p.Batch.MaxTokens > 0 && p.Batch.Account() == payer.Batch.Account())
	}
	// One that cannot be read only makes the shares less even.
	boxes, _ := host.List()
	snapshots, _ := host.Snapshots().List()
	sharers := map[string]bool{sandboxID: true}
	for _, box := range boxes {
		if m := box.Manifest(); m.Role == sandbox.Task && isSharer(m.Payer) && box.Alive() {
			sharers[m.ID] = true
		}
	}
	for _, saved := range snapshots {
		if saved.Pause != nil && isSharer(saved.Payer) {
			sharers[saved.Sandbox] = true
		}
	}
	for _, saved := range snapshots {
		if saved.Move != nil && saved.Sandbox != sandboxID {
			delete(sharers, saved.Sandbox)
		}
	}
	return len(sharers)
}
