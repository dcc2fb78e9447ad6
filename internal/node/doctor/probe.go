package doctor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// bootTimeout is many times what emulation needs.
const bootTimeout = 2 * time.Minute

// A ProbeError says why no sandbox ran under an isolation that has all its prerequisites.
type ProbeError struct {
	// Cause may be long, and quote a guest's console.
	Cause error
	Fix   string
}

func (e *ProbeError) Error() string { return fmt.Sprintf("%v\n%s", e.Cause, e.Fix) }

// Probe runs a sandbox whose command does nothing, and checks that the audit saw it.
// Its error is a [*ProbeError].
func Probe(ctx context.Context, host sandbox.Host, name plan.Isolation) (detail string, err error) {
	detail, err = runProbe(ctx, host, name)
	if err == nil {
		return detail, nil
	}
	fix := "Check that the host's kernel has BTF, and that no container, lockdown or security module keeps root from eBPF, mounts or cgroups"
	if name != plan.Namespace {
		guest, _ := machine.GuestKernel(host) // if it has just gone, err says so
		fix = fmt.Sprintf("Check the guest kernel, %s, and the VMM: install them again, or use those of Paddock's package and `paddock node init`", guest.Image)
	}
	return "", &ProbeError{err, fix}
}

func runProbe(ctx context.Context, host sandbox.Host, name plan.Isolation) (detail string, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, bootTimeout, fmt.Errorf(
		"no guest answered within %s; if this machine is itself a VM, its nested virtualisation may be at fault", bootTimeout))
	defer cancel()
	n := node.Local(host, "")
	config, err := probeConfig(ctx, n, name)
	if err != nil {
		return "", err
	}
	box, err := n.Start(ctx, config, node.Options{})
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, box.Destroy(context.WithoutCancel(ctx))) }()

	result, err := box.Wait(ctx)
	if err != nil {
		return "", err
	}
	if result.Outcome != record.Exited || result.ExitCode != 0 {
		return "", fmt.Errorf("the probe's command ended as %s, with status %d: %s", result.Outcome, result.ExitCode, result.Message)
	}
	audited := false
	_, err = record.Read(box.RecordDir(), func(e record.Event) { audited = audited || slices.Equal(e.Argv, config.Plan.Command) })
	if err == nil && !audited {
		err = errors.New("the probe's command ran, but the audit did not see it")
	}
	return fmt.Sprintf("%s: ran a command in %s", result.Machine, result.EndedAt.Sub(result.CreatedAt).Round(10*time.Millisecond)), err
}

// probeConfig makes an image of the one program that every Paddock has at hand.
func probeConfig(ctx context.Context, n node.Node, name plan.Isolation) (sandbox.Config, error) {
	config := sandbox.Config{ID: sandbox.NewID("doctor"), Role: sandbox.Probe, Lifetime: sandbox.Attached}
	build, err := embedded.Install(n.Host.KernelCacheDir())
	if err != nil {
		return config, fmt.Errorf("state directory: %w", err)
	}
	defer build.Close()
	program := build.Path(embedded.Agent)
	config.Plan, err = n.Decide(ctx, policy.Request{Operator: true, Spec: policy.Spec{
		Isolation: string(name), Image: "dir:" + filepath.Dir(program),
		Command: "/" + filepath.Base(program), Args: []string{agent.DoNothing},
		Limits: &policy.LimitsSpec{Disk: "16MiB"},
	}})
	return config, err
}
