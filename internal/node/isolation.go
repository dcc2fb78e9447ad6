package node

import (
	"context"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// CheckIsolation returns an error if an isolation cannot run here, which names the strongest that can.
func CheckIsolation(host sandbox.Host, wanted plan.Isolation) error {
	if err := machine.CheckHost(); err != nil {
		return err
	}
	err := machine.Check(wanted, host.Tools())
	if err == nil {
		return nil
	}
	err = fmt.Errorf("%s isolation cannot run here: %w", wanted, err)
	for _, other := range plan.Isolations() {
		if machine.Check(other, host.Tools()) == nil {
			return fmt.Errorf("%w\nto use the strongest that can, add --isolation %s", err, other)
		}
	}
	return err
}

// DecideHere is like [Node.Decide], but also refuses a plan whose isolation cannot run here.
func (n Node) DecideHere(ctx context.Context, req policy.Request) (plan.Plan, error) {
	p, err := n.Decide(ctx, req)
	if err != nil {
		return plan.Plan{}, err
	}
	return p, CheckIsolation(n.Host, p.Isolation)
}
