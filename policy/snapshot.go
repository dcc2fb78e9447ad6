package policy

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// WithSnapshotDefaults returns the request with what it leaves out taken from the plan that made its
// snapshot. The result is judged like any other request, so a snapshot grants nothing:
// hosts and credentials never come from it, and its images must be permitted afresh. Only a
// fork gets the variables that may be secret.
//
// With memory, the machine must be like the one that was saved, so its settings are defaults too.
func (r Request) WithSnapshotDefaults(from plan.Plan, memory bool) (Request, error) {
	if img, err := parseImage(r.Spec.Image); r.Spec.Image != "" && (err != nil || img.String() != from.Image) {
		return r, fmt.Errorf("snapshot %s was made from the image %s, not %s: leave the image out", message.Quote(r.Spec.Snapshot), message.Quote(from.Image), message.Quote(r.Spec.Image))
	}
	r.Spec.Image = from.Image
	if len(r.Spec.ImageMounts) == 0 {
		r.Spec.ImageMounts = nil // its array may be another request's
		for _, m := range from.Storage.ImageMounts {
			r.Spec.ImageMounts = append(r.Spec.ImageMounts, ImageMountSpec{Image: m.Image, Path: m.Path})
		}
	}
	r.User, r.Spec.WorkDir = cmp.Or(r.User, from.User), cmp.Or(r.Spec.WorkDir, from.WorkDir)
	if !strings.HasPrefix(strings.TrimSpace(r.Spec.Snapshot), plan.ForkPrefix) {
		from.Env = from.HarmlessEnv()
	}
	env := from.OwnEnv()
	maps.Copy(env, r.Env)
	r.Env = env
	if !memory {
		if !plan.IsBuildResult(r.Spec.Snapshot) { // an image says nothing of its isolation
			r.DefaultIsolation = cmp.Or(r.DefaultIsolation, from.Isolation)
		}
		return r, nil
	}

	r.Spec.Isolation = cmp.Or(r.Spec.Isolation, string(from.Isolation))
	r.CPUs, r.Memory = cmp.Or(r.CPUs, from.Limits.MaxCPUs()), cmp.Or(r.Memory, from.Limits.Memory)
	r.savedCPUs = math.Ceil(from.Limits.MaxCPUs())
	limits := orZero(r.Spec.Limits)
	limits.Disk = cmp.Or(limits.Disk, exactSize(from.Limits.Disk))
	limits.Pids = cmp.Or(limits.Pids, from.Limits.Pids)
	r.Spec.Limits = &limits
	r.Spec.Privileged = r.Spec.Privileged || from.Privileged
	r.Spec.Audit = cmp.Or(r.Spec.Audit, &AuditSpec{Level: string(from.Audit.Level)})
	if len(orZero(r.Spec.Syscalls).Deny) == 0 {
		r.Spec.Syscalls = &SyscallsSpec{Deny: from.DenySyscalls}
	}
	return r, nil
}

// WithKeptDiskDefaults is like [Request.WithSnapshotDefaults], given the plan of the sandbox
// that wrote the request's kept disk. That one's artifacts are collected again, up to the
// size of the disk.
func (r Request) WithKeptDiskDefaults(from plan.Plan) (Request, error) {
	if s := r.Spec; s.Image != "" || s.WorkDir != "" || len(s.Artifacts) > 0 || s.Verifier != nil {
		return r, fmt.Errorf("the kept disk %s is collected as its task would have been: leave out image, work_dir, artifacts and verifier", message.Quote(s.KeptDisk))
	}
	r.Spec.Isolation = cmp.Or(r.Spec.Isolation, string(from.Isolation))
	r.Memory = cmp.Or(r.Memory, from.Limits.Memory)
	limits := orZero(r.Spec.Limits)
	limits.Disk = cmp.Or(limits.Disk, exactSize(from.Limits.Disk))
	if from.Artifacts != nil {
		r.Spec.Artifacts, limits.Artifacts = from.Artifacts.Globs, cmp.Or(limits.Artifacts, limits.Disk)
	}
	r.Spec.Limits, from.Storage.ImageMounts = &limits, nil
	return r.WithSnapshotDefaults(from, false)
}

// RequestFor returns a request for another sandbox like the plan's. It leaves out the
// image, command, environment, files and volumes. Like any other, the request gets
// only what its own profile permits.
func RequestFor(p plan.Plan) Request {
	spec := Spec{
		Isolation: string(p.Isolation), WorkDir: p.WorkDir, Privileged: p.Privileged,
		Egress: egressSpec(p.Egress), Audit: &AuditSpec{Level: string(p.Audit.Level)}, Syscalls: &SyscallsSpec{Deny: p.DenySyscalls},
		Limits: &LimitsSpec{
			Timeout: plan.FormatTimeout(p.Limits.Timeout), Disk: exactSize(p.Limits.Disk), Output: exactSize(p.Limits.Output), Pids: p.Limits.Pids,
		},
	}
	if p.Limits.Paused > 0 {
		spec.Limits.Paused = plan.FormatDuration(p.Limits.Paused)
	}
	if p.Limits.CPUTime > 0 {
		spec.Limits.CPUTime = plan.FormatDuration(p.Limits.CPUTime)
	}
	if p.Idle.Timeout > 0 {
		spec.Idle = &IdleSpec{Timeout: plan.FormatDuration(p.Idle.Timeout), Action: string(p.Idle.Action)}
	}
	for _, c := range p.Credentials {
		if !c.OnlyFallback {
			spec.Credentials = append(spec.Credentials, c.Name)
		}
	}
	req := Request{Spec: spec, Namespace: p.Storage.Namespace, User: p.User, CPUs: p.Limits.CPUs, Memory: p.Limits.Memory, Operator: p.Egress.Operator}
	req.CPUShare = p.Limits.BurstCPUs > 0
	if req.Operator {
		for _, prefix := range p.Egress.Private {
			req.AllowPrivate = append(req.AllowPrivate, prefix.String())
		}
	}
	return req
}

// egressSpec returns an egress block that gives e again, together with the same credentials.
func egressSpec(e plan.Egress) *EgressSpec {
	spec := &EgressSpec{MaxConnectionsPerSecond: e.Budget.ConnectionsPerSecond, MaxBytesSent: exactSize(e.Budget.BytesSent)}
	if e.Budget.Connections != plan.Unlimited {
		spec.MaxConnections = e.Budget.Connections
	}
	spec.AsOf = e.AsOfText()
	for _, mirror := range e.Mirrors {
		spec.Mirrors = append(spec.Mirrors, mirror.String())
	}
	if e.Observe {
		spec.Mode = "observe"
	}
	for _, g := range e.Allow {
		if g.From == "" || g.From[0] == '@' {
			spec.Allow = append(spec.Allow, g.To.String())
		}
	}
	for _, d := range e.Deny {
		spec.Deny = append(spec.Deny, d.String())
	}
	for _, d := range e.Passthrough {
		spec.Passthrough = append(spec.Passthrough, d.String())
	}
	for _, r := range e.Rules {
		spec.Rules = append(spec.Rules, RuleSpec{Host: r.Host.String(), Methods: r.Methods, Paths: r.Paths})
	}
	return spec
}

// exactSize writes a size as its String method does, but rounds nothing. It leaves out
// [plan.Unlimited], which a request gets by having no timeout.
func exactSize(s plan.Size) string {
	if s == plan.Unlimited {
		return ""
	}
	return strconv.FormatInt(int64(s), 10) + "B"
}
