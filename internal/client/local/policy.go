package local

import (
	"context"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

// WithPolicy returns a client of this machine that puts each start to the policy at
// policyPath, which may be empty.
func WithPolicy(host sandbox.Host, policyPath string) *client.Client {
	return New(host, func(ctx context.Context, request policy.Request) (sandbox.Config, error) {
		p, err := node.Local(host, policyPath).DecideHere(ctx, request)
		return sandbox.Config{Plan: p}, err
	})
}

// ForForks is like [WithPolicy], with the host's settings that a sandbox was started with.
func ForForks(stateDir, policyPath string, original client.Info) (*client.Client, error) {
	box, err := sandbox.Host{StateDir: stateDir}.Open(original.ID)
	if err != nil {
		return nil, err
	}
	state := box.State()
	if state.Plan.PolicyHash != "" && policyPath == "" {
		return nil, fmt.Errorf("%s runs under a policy, and so must its forks: add --policy, or --nomad for an allocation", original.Name)
	}
	state.Host.StateDir = stateDir
	return WithPolicy(state.Host, policyPath), nil
}
