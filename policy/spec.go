package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Spec is the body of a job's config block, as its author wrote it. A zero
// field is one that was left out.
//
// The driver derives Nomad's schema from these tags and decodes with them, so
// fields keep to strings, numbers, booleans, string lists and blocks.
type Spec struct {
	Image       string      `hcl:"image,optional"`
	Isolation   string      `hcl:"isolation,optional"`
	Entrypoint  []string    `hcl:"entrypoint,optional"`
	Command     string      `hcl:"command,optional"`
	Args        []string    `hcl:"args,optional"`
	WorkDir     string      `hcl:"work_dir,optional"`
	Credentials []string    `hcl:"credentials,optional"`
	Ports       []string    `hcl:"ports,optional"`
	Egress      *EgressSpec `hcl:"egress,block"`
	Limits      *LimitsSpec `hcl:"limits,block"`
	Idle        *IdleSpec   `hcl:"idle,block"`

	Workspace *WorkspaceSpec     `hcl:"workspace,block"`
	Inputs    []InputSpec        `hcl:"input,block"`
	Artifacts []string           `hcl:"artifacts,optional"`
	Verifier  *plan.VerifierSpec `hcl:"verifier,block"`

	Audit      *AuditSpec    `hcl:"audit,block"`
	Syscalls   *SyscallsSpec `hcl:"syscalls,block"`
	Privileged bool          `hcl:"privileged,optional"`
	Worker     *WorkerSpec   `hcl:"worker,block"`

	Snapshot         string       `hcl:"snapshot,optional"`
	SnapshotDiskOnly bool         `hcl:"snapshot_disk_only,optional"`
	Setup            []string     `hcl:"setup,optional"`
	Volumes          []VolumeSpec `hcl:"volume,block"`
}

// EgressSpec is a job's egress block.
type EgressSpec struct {
	Allow []string   `hcl:"allow,optional"`
	Deny  []string   `hcl:"deny,optional"`
	Rules []RuleSpec `hcl:"rule,block"`
	// Mode is "enforce", the default, or "observe".
	Mode                    string `hcl:"mode,optional"`
	MaxConnections          int    `hcl:"max_connections,optional"`
	MaxConnectionsPerSecond int    `hcl:"max_connections_per_second,optional"`
	MaxBytesSent            string `hcl:"max_bytes_sent,optional"`
}

// RuleSpec is a rule block, in a job or a profile.
type RuleSpec struct {
	Host    string   `hcl:"host"`
	Methods []string `hcl:"methods,optional"`
	Paths   []string `hcl:"paths,optional"`
}

// LimitsSpec is a job's limits block. CPU and memory come with the [Request].
type LimitsSpec struct {
	Timeout string `hcl:"timeout,optional"`
	CPUTime string `hcl:"cpu_time,optional"`
	Disk    string `hcl:"disk,optional"`
	Pids    int    `hcl:"pids,optional"`
	Output  string `hcl:"output,optional"`

	Artifacts string `hcl:"artifacts,optional"`
}

// ParseSpec reads a file that holds the body of a config block. It refuses
// malformed values here, where their lines are known, but not missing ones,
// which flags may supply.
func ParseSpec(filename string, src []byte) (Spec, error) {
	var spec Spec
	source, err := decode(filename, src, &spec)
	if err != nil {
		return Spec{}, err
	}
	at := newReport()
	spec.check(at)
	if err := source.errors(at); err != nil {
		return Spec{}, err
	}
	return spec, nil
}

// check reports malformed values, but not missing ones.
func (s Spec) check(at report) {
	if s.Isolation != "" {
		parseIsolation(at.field("isolation"), s.Isolation)
	}
	s.checkProcess(at)
	s.parseStorage(at)
	s.checkFiles(at)
	orZero(s.Egress).parse(at.field("egress"))
	orZero(s.Limits).parse(at.field("limits"))
	s.Idle.parse(at.field("idle"))
	orZero(s.Audit).parse(at.field("audit"))
	orZero(s.Syscalls).parse(at.field("syscalls"))
}

// orZero reads an absent block as an empty one.
func orZero[T any](block *T) (value T) {
	if block != nil {
		value = *block
	}
	return value
}

// countTrue is for settings of which only one may be given.
func countTrue(conditions ...bool) int {
	return len(slices.DeleteFunc(conditions, func(c bool) bool { return !c }))
}

// keyword returns s as it is compared with a setting's choices.
func keyword(s string) string { return strings.ToLower(strings.TrimSpace(s)) }

func parseIsolation(at report, s string) (plan.Isolation, bool) {
	isolation := plan.Isolation(keyword(s))
	if !slices.Contains(plan.Isolations(), isolation) {
		at.addf("%s is not an isolation: choose from %s", message.Quote(s), message.List(plan.Isolations()))
		return "", false
	}
	return isolation, true
}

// parse reads the block, with no regard to any profile.
func (s EgressSpec) parse(at report) plan.Egress {
	var e plan.Egress
	for at, entry := range each(at.field("allow"), s.Allow) {
		grants, err := expand(entry)
		at.add(err)
		e.Allow = append(e.Allow, grants...)
	}
	addPresetRules(&e)
	for at, spec := range each(at.field("rule"), s.Rules) {
		if rule := spec.parse(at); rule.Host != (plan.Destination{}) {
			e.Rules = append(e.Rules, rule)
			e.Allow = append(e.Allow, plan.Grant{To: rule.Host, From: "a rule"})
		}
	}
	e.Deny = parseDestinations(at.field("deny"), s.Deny, func(d plan.Destination) error {
		if d.Prefix().IsValid() && d.HasPorts() {
			return fmt.Errorf("%q: an address is denied on every port, so write %q", d, d.WithoutPorts())
		}
		return nil
	})
	switch keyword(s.Mode) {
	case "", "enforce":
	case "observe":
		e.Observe = true
	default:
		at.field("mode").addf(`%s is not a mode: write "enforce" or "observe"`, message.Quote(s.Mode))
	}
	e.Budget = plan.Budget{
		Connections:          connectionsLimit.check(at, s.MaxConnections),
		ConnectionsPerSecond: connectionRateLimit.check(at, s.MaxConnectionsPerSecond),
		BytesSent:            bytesSentLimit.parse(at, s.MaxBytesSent, plan.ParseSize),
	}
	return e
}

// parseDestinations reads a list whose entries must also pass check, if it is not nil.
func parseDestinations(at report, entries []string, check func(plan.Destination) error) []plan.Destination {
	var out []plan.Destination
	for at, entry := range each(at, entries) {
		grants, err := expand(entry)
		at.add(err)
		for _, g := range grants {
			if check != nil {
				if err := check(g.To); err != nil {
					at.add(err)
					continue
				}
			}
			out = append(out, g.To)
		}
	}
	return out
}

func parsePrefixes(at report, entries []string) []netip.Prefix {
	var out []netip.Prefix
	for at, entry := range each(at, entries) {
		prefix, err := plan.ParsePrefix(strings.TrimSpace(entry))
		if err != nil {
			at.addf("%s: %v", message.Quote(entry), err)
			continue
		}
		out = append(out, prefix)
	}
	return out
}

func (s LimitsSpec) parse(at report) plan.Limits {
	return plan.Limits{
		Timeout: timeoutLimit.parse(at, s.Timeout, plan.ParseDuration),
		CPUTime: cpuTimeLimit.parse(at, s.CPUTime, plan.ParseDuration),
		Disk:    diskLimit.parse(at, s.Disk, plan.ParseSize),
		Pids:    pidsLimit.check(at, s.Pids),
		Output:  outputLimit.parse(at, s.Output, plan.ParseSize),
	}
}
