package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Setting is one value of a plan, in the words of a job or a profile.
type Setting struct {
	Name  string `json:"name"`
	Value string `json:"value"`
	// From says where the value came from.
	From string `json:"from"`
}

// Where values come from, besides presets and credentials.
const (
	fromJob     = "job"
	fromProfile = "profile"
	fromDefault = "profile default"
	fromCeiling = "profile ceiling"
	fromBuiltIn = "built-in default"
	fromImage   = "image"

	fromNoTimeout = `timeout "none"`
)

// Explain decides a request, and lists the plan's values with the origin of each.
// The job's own variables are left out, since they may hold secrets.
func (p *Policy) Explain(req Request) ([]Setting, error) {
	decided, err := p.Decide(req)
	if err != nil {
		return nil, err
	}
	profile, err := p.profileFor(req)
	if err != nil {
		return nil, err
	}
	e := explanation{req: req, profile: profile, plan: decided}
	e.sandbox()
	e.limits()
	e.credentials()
	e.egress()
	e.storage()
	e.operation()
	return e.settings, nil
}

type explanation struct {
	req      Request
	profile  *profile
	plan     plan.Plan
	settings []Setting
}

func (e *explanation) add(name string, value any, from string) {
	e.settings = append(e.settings, Setting{name, fmt.Sprint(value), from})
}

// origin says where a value came from, given whether the job and the profile set it.
func origin(job, profile bool) string {
	switch {
	case job:
		return fromJob
	case profile:
		return fromProfile
	}
	return fromBuiltIn
}

func (e *explanation) sandbox() {
	spec, p := e.req.Spec, e.plan
	e.add("isolation", p.Isolation, origin(spec.Isolation != "", !slices.Equal(e.profile.Isolations, []plan.Isolation{plan.CloudHypervisor})))
	e.add("image", cmp.Or(p.Image, "the snapshot's, if the profile permits it"), fromJob)
	if _, local := parseLocal(p.Image); p.AnonymousPull {
		e.add("registry login", "none", fromBuiltIn)
	} else if !local {
		e.add("registry login", "the node's", origin(false, !e.profile.isBuiltIn()))
	}
	if p.Entrypoint != nil {
		e.add("entrypoint", fmt.Sprintf("%.200q", p.Entrypoint), fromJob)
	}
	orImage := func(name, value string, given bool) {
		if given {
			e.add(name, value, fromJob)
		} else {
			e.add(name, "the image's", fromImage)
		}
	}
	orImage("command", fmt.Sprintf("%.200q", p.Command), p.Command != nil)
	orImage("user", p.User, p.User != "")
	orImage("work_dir", p.WorkDir, p.WorkDir != "")
	for _, v := range p.HostVolumes {
		e.add("volume_mount", v.Destination, fromJob)
	}
	e.add("privileged", p.Privileged, origin(spec.Privileged, false))
}

func (e *explanation) limits() {
	asked, got, most := orZero(e.req.Spec.Limits), e.plan.Limits, e.profile.Max
	def, _ := e.profile.defaultsFor(got.Timeout)
	e.settings = append(e.settings,
		cpusLimit.explain("resources", e.req.CPUs != 0, got.CPUs, def.CPUs, most.CPUs),
		memoryLimit.explain("resources", e.req.Memory != 0, got.Memory, def.Memory, most.Memory),
		timeoutLimit.explain("limits", asked.Timeout != "", got.Timeout, def.Timeout, most.Timeout),
		cpuTimeLimit.explain("limits", asked.CPUTime != "", got.CPUTime, def.CPUTime, most.CPUTime),
		pausedLimit.explain("limits", asked.Paused != "", got.Paused, def.Paused, most.Paused),
		diskLimit.explain("limits", asked.Disk != "", got.Disk, def.Disk, most.Disk),
		pidsLimit.explain("limits", asked.Pids != 0, got.Pids, def.Pids, most.Pids),
		outputLimit.explain("limits", asked.Output != "", got.Output, def.Output, most.Output),
	)
	if e.req.CPUShare && e.req.Spec.CPUHardLimit {
		e.add("cpu_hard_limit", true, fromJob)
	} else if e.req.CPUShare {
		e.add(burstLimit.name, e.profile.burstCPUs(), origin(false, e.profile.burstCPUs() != burstLimit.fallback))
	}
}

// explain says how resolve came to a value.
func (l limit[T]) explain(block string, asked bool, got, preferred, ceiling T) Setting {
	s := Setting{block + "." + l.name, l.describe(got), fromBuiltIn}
	switch {
	case got == 0:
	case asked:
		s.From = fromJob
	case got == plan.Unlimited:
		s.From = fromNoTimeout
	case preferred == plan.Unlimited:
		s.From = fromCeiling
	case preferred != 0:
		s.From = fromDefault
	case got != l.fallback:
		s.From = fromCeiling
	}
	if ceiling != 0 && s.From != fromCeiling {
		s.From += ", at most " + l.format(ceiling)
	}
	return s
}

func (e *explanation) credentials() {
	for _, c := range e.plan.Credentials {
		from := fromJob
		if c.OnlyFallback {
			from = "a credential's fallback"
		}
		e.add("credentials", c.Name, from)
		for _, name := range c.Variables() {
			e.add("env."+name, c.Placeholder(), "credential "+c.Name)
		}
	}
	if slices.ContainsFunc(e.plan.Credentials, plan.Credential.NeedsVault) {
		e.add("vault_role", e.plan.VaultRole, origin(false, e.plan.VaultRole != "paddock-"+e.profile.Name))
	}
}

func (e *explanation) egress() {
	asked, got := orZero(e.req.Spec.Egress), e.plan.Egress
	mode := "enforce"
	if got.Observe {
		mode = "observe"
	}
	e.add("egress.mode", mode, origin(asked.Mode != "", false))
	if len(got.Allow) == 0 {
		e.add("egress.allow", "nothing", fromBuiltIn)
	}
	for _, g := range got.Allow {
		from := cmp.Or(g.From, fromJob)
		if strings.HasPrefix(from, "@") {
			from = "preset " + from
		}
		e.add("egress.allow", g.To, from)
	}
	restrictions := func(deny []plan.Destination, rules []plan.Rule, from string) {
		for _, d := range deny {
			e.add("egress.deny", d, from)
		}
		for _, r := range rules {
			if text := fmt.Sprint(r.Host, " ", r); r.Host == goArchives.Host && slices.Equal(r.Paths, goArchives.Paths) {
				e.add("egress.rule", text, "preset @go")
			} else {
				e.add("egress.rule", text, from)
			}
		}
	}
	restrictions(got.Deny, got.Rules, fromJob)
	restrictions(orZero(got.Profile).Deny, orZero(got.Profile).Rules, fromProfile)
	for _, d := range e.profile.Intercept {
		e.add("egress.intercept", d, fromProfile)
	}
	for _, d := range got.Passthrough {
		e.add("egress.passthrough", d, fromJob)
	}
	if asked.AsOf != "" {
		e.add("egress.as_of", got.AsOfText(), fromJob)
	} else if !got.AsOf.IsZero() {
		e.add("egress.as_of", got.AsOfText(), fromProfile)
	}
	for _, mirror := range e.profile.Mirrors {
		e.add("egress.mirrors", mirror, fromProfile)
	}
	for _, mirror := range got.Mirrors[len(e.profile.Mirrors):] {
		e.add("egress.mirrors", mirror, fromJob)
	}
	for _, prefix := range got.Private {
		e.add("egress.private", prefix, fromProfile)
	}
	budget, most := got.Budget, e.profile.MaxBudget
	_, def := e.profile.defaultsFor(e.plan.Limits.Timeout)
	e.settings = append(e.settings,
		connectionsLimit.explain("egress", asked.MaxConnections != 0, budget.Connections, def.Connections, most.Connections),
		connectionRateLimit.explain("egress", asked.MaxConnectionsPerSecond != 0, budget.ConnectionsPerSecond, def.ConnectionsPerSecond, most.ConnectionsPerSecond),
		bytesSentLimit.explain("egress", asked.MaxBytesSent != "", budget.BytesSent, def.BytesSent, most.BytesSent),
	)
}

func (e *explanation) storage() {
	s, most := e.plan.Storage, e.profile.Storage
	if s.Snapshot != "" {
		e.add("snapshot", s.Snapshot, fromJob)
	}
	if s.DiskOnly {
		e.add("snapshot_disk_only", true, fromJob)
	}
	if s.SetupWithoutWorkspace {
		e.add("setup_without_workspace", true, fromJob)
	}
	if s.KeptDisk != "" {
		e.add("kept_disk", s.KeptDisk, fromJob)
	}
	if s.Setup != nil {
		e.add("setup", fmt.Sprintf("%.200q", s.Setup), fromJob)
	}
	e.add("storage.max_snapshots", s.Quota.Snapshots, origin(false, most.NoSnapshots || most.Max.Snapshots != 0))
	e.add("storage.max_snapshot_space", s.Quota.SnapshotSpace, origin(false, most.Max.SnapshotSpace != 0))
	e.add("storage.max_kept_disk_space", s.Quota.KeptDiskSpace, origin(false, most.Max.KeptDiskSpace != 0))
	for _, v := range s.NamedVolumes {
		size := "as it is, or " + min(plan.DefaultVolumeSize, s.Quota.VolumeSpace).String() + " if new"
		if v.Size != 0 {
			size = v.Size.String()
		}
		e.add("volume", fmt.Sprintf("%s at %s, %s", v.Name, v.Path, size), fromJob)
	}
	for _, m := range s.ImageMounts {
		e.add("image_mount", m.Image+" at "+m.Path, fromJob)
	}
	if s.NamedVolumes != nil {
		e.add("storage.max_volume_space", s.Quota.VolumeSpace, origin(false, most.Max.VolumeSpace != 0))
	}
}

func (e *explanation) operation() {
	audit := e.plan.Audit
	e.add("audit.level", audit.Level, origin(orZero(e.req.Spec.Audit).Level != "", audit.Level == e.profile.Audit.Level))
	if audit.StopOnOverflow {
		e.add("audit.overflow", "stop", fromProfile)
	}
	for _, name := range e.plan.DenySyscalls {
		e.add("syscalls.deny", name, fromJob)
	}
	for _, access := range []Access{Exec, Control} {
		e.add(string(access), !e.profile.Closed[access], origin(false, e.profile.Closed[access]))
	}
	if most := e.plan.MaxSandboxes; most > 0 {
		e.add(sandboxesLimit.name, most, fromProfile)
	}
}
