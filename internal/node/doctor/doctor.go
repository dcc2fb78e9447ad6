// Package doctor finds out what a machine can run, and what would fix the rest.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/embedded"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// bootTimeout is many times what emulation needs.
const bootTimeout = 2 * time.Minute

// A Status sums up a finding.
type Status string

// The statuses.
const (
	OK   Status = "ok"
	Warn Status = "warn"
	Fail Status = "FAIL"
)

// A Finding is the answer to one question. The detail of a failure includes its fix.
type Finding struct {
	Status  Status `json:"status"`
	Subject string `json:"subject"`
	Detail  string `json:"detail"`
}

// Examine reports its findings as it makes them, and returns those of the isolations
// under which a command really ran.
func Examine(ctx context.Context, host sandbox.Host, isolations []plan.Isolation, report func(Finding)) (working []plan.Isolation) {
	check := func(subject, detail string, err error) bool {
		if err != nil {
			report(Finding{Fail, subject, err.Error()})
		} else {
			report(Finding{OK, subject, detail})
		}
		return err == nil
	}
	release, err := machine.HostKernel()
	if !check("host kernel", describeKernel(release), err) || !check("host", "root, mkfs.ext4 and the guest agent", machine.CheckHost()) {
		return nil
	}
	stateDir := examineStateDir(host)
	report(stateDir)
	if stateDir.Status == Fail {
		return nil
	}
	cgroups, err := cgroup.Version()
	check("cgroups", cgroups, err)
	check("BTF", "the kernel describes its types, for the audit of namespace sandboxes", checkBTF())
	guest, err := machine.GuestKernel(host.Tools())
	check("guest kernel", describeKernel(guest.Release)+", at "+guest.Image, err)
	check("KVM", "the processor and /dev/kvm", machine.KVM())

	for _, name := range isolations {
		version, err := node.IsolationVersion(host, name)
		detail := ""
		if err == nil {
			detail, err = Try(ctx, host, name)
		}
		if check(string(name), detail, err) {
			working = append(working, name)
		}
		for _, warning := range warnings(name, version) {
			report(Finding{Warn, string(name), warning})
		}
	}
	return working
}

func describeKernel(release string) string {
	return fmt.Sprintf("Linux %s (%s or later is needed)", release, machine.OldestKernel)
}

func checkBTF() error {
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err != nil {
		return errors.New("the kernel has no BTF, which namespace isolation needs; use one built with CONFIG_DEBUG_INFO_BTF")
	}
	return nil
}

// A TrialError says why no sandbox ran under an isolation that has all its prerequisites.
type TrialError struct {
	// Cause may be long, and quote a guest's console.
	Cause error
	Fix   string
}

func (e *TrialError) Error() string { return fmt.Sprintf("%v\n%s", e.Cause, e.Fix) }

// Try runs a sandbox whose command does nothing, and checks that the audit saw it.
// Its error is a [*TrialError].
func Try(ctx context.Context, host sandbox.Host, name plan.Isolation) (detail string, err error) {
	detail, err = try(ctx, host, name)
	if err == nil {
		return detail, nil
	}
	fix := "Check that the host's kernel has BTF, and that no container, lockdown or security module keeps root from eBPF, mounts or cgroups"
	if name != plan.Namespace {
		guest, _ := machine.GuestKernel(host.Tools()) // if it has just gone, err says so
		fix = fmt.Sprintf("Check the guest kernel, %s, and the VMM: install them again, or use those of the paddock-kernel package and `paddock node init`", guest.Image)
	}
	return "", &TrialError{err, fix}
}

func try(ctx context.Context, host sandbox.Host, name plan.Isolation) (detail string, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, bootTimeout, fmt.Errorf(
		"no guest answered within %s; if this machine is itself a VM, its nested virtualisation may be at fault", bootTimeout))
	defer cancel()
	n := node.Local(host, "")
	config, err := trialConfig(ctx, n, name)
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
		return "", fmt.Errorf("the trial command ended as %s, with status %d: %s", result.Outcome, result.ExitCode, result.Message)
	}
	audited := false
	_, err = record.Read(box.RecordDir(), func(e record.Event) { audited = audited || slices.Equal(e.Argv, config.Plan.Command) })
	if err == nil && !audited {
		err = errors.New("the trial command ran, but the audit did not see it")
	}
	return fmt.Sprintf("%s: ran a command in %s", result.Machine, result.EndedAt.Sub(result.CreatedAt).Round(10*time.Millisecond)), err
}

// trialConfig makes an image of the one program that every Paddock has at hand.
func trialConfig(ctx context.Context, n node.Node, name plan.Isolation) (sandbox.Config, error) {
	config := sandbox.Config{ID: sandbox.NewID("doctor"), Role: sandbox.Probe, Lifetime: sandbox.Attached}
	program, err := embedded.Agent.Install(n.Host.Tools().CacheDir)
	if err != nil {
		return config, fmt.Errorf("state directory: %w", err)
	}
	config.Plan, err = n.Decide(ctx, policy.Request{Operator: true, Spec: policy.Spec{
		Isolation: string(name), Image: "dir:" + filepath.Dir(program),
		Command: "/" + filepath.Base(program), Args: []string{agent.DoNothing},
		Limits: &policy.LimitsSpec{Disk: "16MiB"},
	}})
	return config, err
}
