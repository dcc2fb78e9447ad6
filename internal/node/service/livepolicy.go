package service

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// policyInterval is how often running sandboxes are brought up to date with the policy.
	policyInterval = time.Second
	// permitTimeout is how long one has to answer, before it is left for the next round.
	permitTimeout = 2 * time.Second
)

// permission returns what the last good policy permits a sandbox, or nil if there has been none.
func (s *Service) permission(config sandbox.Config) *plan.Permission {
	rules := s.source.LastGood()
	if rules == nil {
		return nil
	}
	return new(permissionUnder(rules, config))
}

func permissionUnder(rules *policy.Policy, config sandbox.Config) plan.Permission {
	subject := config.Subject()
	return rules.Permission(subject.Namespace, subject.Job, config.Plan)
}

// followPolicy tells every sandbox that Nomad started, in whatever role, what the last good policy
// permits it, until ctx ends. Sandboxes remember that, so a plugin that is down changes nothing,
// and one that has just started tells them all again.
func (s *Service) followPolicy(ctx context.Context) {
	told := map[string]*policy.Policy{} // by sandbox ID
	onceSettled(ctx, s.source.LastGood, func(rules *policy.Policy) { told = s.tellSandboxes(ctx, rules, told) })
}

// onceSettled calls use in each round whose policy is that of the round before. Half of a save can be
// a valid policy, and the connections and leases that it would take away cannot be given back.
func onceSettled(ctx context.Context, read func() *policy.Policy, use func(*policy.Policy)) {
	var previous *policy.Policy
	for ctx.Err() == nil {
		rules := read()
		if rules != nil && previous != nil && rules.Hash() == previous.Hash() {
			use(rules)
		}
		previous = rules
		select {
		case <-ctx.Done():
		case <-time.After(policyInterval):
		}
	}
}

// tellSandboxes returns the sandboxes that now have rules. It reads only those that did not.
func (s *Service) tellSandboxes(ctx context.Context, rules *policy.Policy, before map[string]*policy.Policy) map[string]*policy.Policy {
	ids := s.Host.IDs()
	errs := make([]error, len(ids))
	var telling sync.WaitGroup
	for i, id := range ids {
		if had := before[id]; had == nil || had.Hash() != rules.Hash() {
			telling.Go(func() { errs[i] = s.tellSandbox(ctx, rules, id) })
		}
	}
	telling.Wait()
	told := map[string]*policy.Policy{}
	for i, id := range ids {
		if errs[i] == nil {
			told[id] = rules
		}
	}
	return told
}

func (s *Service) tellSandbox(ctx context.Context, rules *policy.Policy, id string) error {
	box, err := s.Host.Open(id)
	if err != nil {
		return err // it may be only now starting
	}
	config := box.Manifest().Config
	if config.Subject().Job == "" { // somebody started it by hand, perhaps under another policy
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, permitTimeout)
	defer cancel()
	err = box.Permit(ctx, permissionUnder(rules, config))
	switch {
	case errors.Is(err, wire.Unsupported):
		s.log.Warn("the policy does not reach a sandbox that an earlier release started", "sandbox", id)
	case err != nil && !errors.Is(err, wire.Ended):
		s.log.Warn("could not tell a sandbox of the policy, and will try again", "sandbox", id, "error", err)
		return err
	}
	return nil
}
