package policy

import (
	"cmp"
	"slices"
	"strings"

	"github.com/elastic/go-seccomp-bpf/arch"
)

// An AuditLevel says how much of what a workload asks of its kernel is recorded.
// What the host sees, such as connections, is recorded at every level.
type AuditLevel string

// The audit levels.
const (
	AuditOff      AuditLevel = "off"
	AuditStandard AuditLevel = "standard"
	AuditFull     AuditLevel = "full" // adds reads, and a count of every system call
)

func auditLevels() []AuditLevel { return []AuditLevel{AuditOff, AuditStandard, AuditFull} }

func (l AuditLevel) below(other AuditLevel) bool {
	return slices.Index(auditLevels(), l) < slices.Index(auditLevels(), other)
}

// Audit says how a sandbox is audited. In a profile, Level is the least that a job may ask for.
type Audit struct {
	Level AuditLevel `json:"level"`
	// StopOnOverflow ends the task when an event is lost. Otherwise it is only counted.
	StopOnOverflow bool `json:"stop_on_overflow,omitempty"`
}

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
func parseAuditLevel(at report, s string) AuditLevel {
	level := AuditLevel(strings.ToLower(strings.TrimSpace(s)))
	if s != "" && !slices.Contains(auditLevels(), level) {
		at.addf("%s is not an audit level: choose from %s", quote(s), list(auditLevels()))
		return ""
	}
	return level
}

func (s AuditSpec) parse(at report) AuditLevel { return parseAuditLevel(at.field("level"), s.Level) }

func (b auditBlock) parse(at report) Audit {
	a := Audit{Level: parseAuditLevel(at.field("min_level"), b.MinLevel)}
	switch strings.ToLower(strings.TrimSpace(b.Overflow)) {
	case "", "drop":
	case "stop":
		a.StopOnOverflow = true
	default:
		at.field("overflow").addf(`%s is not a choice: write "drop" or "stop"`, quote(b.Overflow))
	}
	return a
}

// parse accepts the calls of either architecture, so that one job suits every node.
func (s SyscallsSpec) parse(at report) []string {
	var names []string
	for at, entry := range each(at.field("deny"), s.Deny) {
		name := strings.ToLower(strings.TrimSpace(entry))
		_, onAMD64 := arch.X86_64.SyscallNames[name]
		_, onARM64 := arch.AARCH64.SyscallNames[name]
		switch {
		case !onAMD64 && !onARM64:
			at.addf("%s is not a system call: use a name from syscalls(2), such as ptrace", quote(entry))
		case name == "execve" || name == "write":
			at.addf("%s cannot be denied, since the command is started with it", name)
		default:
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (d decision) audit() Audit {
	at, a := d.at.field("audit"), d.profile.Audit
	least := cmp.Or(a.Level, AuditStandard)
	switch a.Level = orZero(d.req.Spec.Audit).parse(at); {
	case a.Level == "" && least == AuditOff:
		a.Level = AuditStandard
	case a.Level == "":
		a.Level = least
	case a.Level.below(least):
		d.refuse(at.field("level"), quote(string(a.Level)), "audit.min_level", string(least))
	}
	return a
}

func (d decision) privileged(isolation Isolation) bool {
	switch at := d.at.field("privileged"); {
	case !d.req.Spec.Privileged:
	case isolation == Namespace:
		at.addf("namespace isolation shares the host's kernel, which no workload may have: choose %s or %s", CloudHypervisor, QEMU)
	case !d.profile.Privileged:
		d.refuse(at, "true", "privileged setting", "false")
	}
	return d.req.Spec.Privileged
}
