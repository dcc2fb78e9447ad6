package policy

import (
	"cmp"
	"slices"

	"github.com/elastic/go-seccomp-bpf/arch"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// AuditSpec is a job's audit block.
type AuditSpec struct {
	Level string `hcl:"level,optional"`
}

// SyscallsSpec is a job's syscalls block.
type SyscallsSpec struct {
	Deny []string `hcl:"deny,optional"`
}

// auditBlock is a profile's audit block.
type auditBlock struct {
	MinLevel string `hcl:"min_level,optional"`
	Overflow string `hcl:"overflow,optional"`
}

// parseAuditLevel returns "" for a level that is left out or wrong.
func parseAuditLevel(at location, s string) plan.AuditLevel {
	if s == "" {
		return ""
	}
	return parseChoice(at, s, "an audit level", plan.AuditLevels())
}

func (s AuditSpec) parse(at location) plan.AuditLevel {
	return parseAuditLevel(at.field("level"), s.Level)
}

func (b auditBlock) parse(at location) plan.Audit {
	a := plan.Audit{Level: parseAuditLevel(at.field("min_level"), b.MinLevel)}
	switch keyword(b.Overflow) {
	case "", "drop":
	case "stop":
		a.StopOnOverflow = true
	default:
		at.field("overflow").reportf(`%s is not a choice: write "drop" or "stop"`, message.Quote(b.Overflow))
	}
	return a
}

// parse accepts the calls of either architecture, so that one job suits every node.
func (s SyscallsSpec) parse(at location) []string {
	var names []string
	for at, entry := range each(at.field("deny"), s.Deny) {
		name := keyword(entry)
		_, onAMD64 := arch.X86_64.SyscallNames[name]
		_, onARM64 := arch.AARCH64.SyscallNames[name]
		switch {
		case !onAMD64 && !onARM64:
			at.reportf("%s is not a system call: use a name from syscalls(2), such as ptrace", message.Quote(entry))
		case name == "execve" || name == "write":
			at.reportf("%s cannot be denied, since the command is started with it", name)
		default:
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (d decision) audit() plan.Audit {
	at, a := d.at.field("audit"), d.profile.Audit
	least := cmp.Or(a.Level, plan.AuditStandard)
	a.Level = orZero(d.req.Spec.Audit).parse(at)
	switch {
	case a.Level == "" && least == plan.AuditOff:
		a.Level = plan.AuditStandard
	case a.Level == "":
		a.Level = least
	case a.Level.Below(least):
		d.refuse(at.field("level"), message.Quote(string(a.Level)), "audit.min_level", string(least))
	}
	return a
}

func (d decision) privileged(isolation plan.Isolation) bool {
	switch at := d.at.field("privileged"); {
	case !d.req.Spec.Privileged:
	case isolation == plan.Namespace:
		at.reportf("namespace isolation shares the host's kernel, which no workload may have: choose %s or %s", plan.CloudHypervisor, plan.QEMU)
	case !d.profile.Privileged:
		d.refuse(at, "true", "privileged setting", "false")
	}
	return d.req.Spec.Privileged
}
