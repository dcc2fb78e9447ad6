// Package doctor finds out what a machine can run, and what would fix the rest, and whether credentials work.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Status sums up a finding.
type Status string

// The statuses.
const (
	OK   Status = "ok"
	Warn Status = "warn"
	Fail Status = "FAIL"
	// Skip says that there is no answer either way.
	Skip Status = "skip"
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
	check := func(subject, detail string, err error) {
		if err != nil {
			report(Finding{Fail, subject, err.Error()})
		} else {
			report(Finding{OK, subject, detail})
		}
	}
	release, err := machine.HostKernel()
	check("host kernel", describeKernel(release), err)
	if err != nil {
		return nil
	}
	err = machine.CheckHost()
	check("host", "root, mkfs.ext4 and the guest agent", err)
	if err != nil {
		return nil
	}
	stateDir := examineStateDir(host)
	report(stateDir)
	examineKeptDisks(host, report)
	if stateDir.Status == Fail {
		return nil
	}
	cgroups, err := cgroup.Version()
	check("cgroups", cgroups, err)
	report(examineBandwidth(host))
	check("BTF", "the kernel describes its types, for the audit of namespace sandboxes", checkBTF())
	guest, err := machine.GuestKernel(host)
	check("guest kernel", describeKernel(guest.Release)+", at "+guest.Image, err)
	check("KVM", "the processor and /dev/kvm", machine.KVM())

	for _, name := range isolations {
		version, err := node.IsolationVersion(host, name)
		detail := ""
		if err == nil {
			detail, err = Probe(ctx, host, name)
		}
		check(string(name), detail, err)
		if err == nil {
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
