package policy

import (
	"strconv"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// RequestFor returns a request for another sandbox like the plan's, but for what starts it:
// its image, command, environment, files and volumes. Like any other, the request gets
// only what its own profile permits.
func RequestFor(p plan.Plan) Request {
	spec := Spec{
		Isolation: string(p.Isolation), WorkDir: p.WorkDir, Privileged: p.Privileged,
		Egress: egressSpec(p.Egress), Audit: &AuditSpec{Level: string(p.Audit.Level)}, Syscalls: &SyscallsSpec{Deny: p.DenySyscalls},
		Limits: &LimitsSpec{
			Timeout: plan.FormatDuration(p.Limits.Timeout), Disk: exactSize(p.Limits.Disk), Output: exactSize(p.Limits.Output), Pids: p.Limits.Pids,
		},
	}
	if p.Limits.CPUTime > 0 {
		spec.Limits.CPUTime = plan.FormatDuration(p.Limits.CPUTime)
	}
	if p.Idle.Timeout > 0 {
		spec.Idle = &IdleSpec{Timeout: plan.FormatDuration(p.Idle.Timeout), Action: string(p.Idle.Action)}
	}
	for _, c := range p.Credentials {
		spec.Credentials = append(spec.Credentials, c.Name)
	}
	req := Request{Spec: spec, Namespace: p.Storage.Namespace, User: p.User, CPUs: p.Limits.CPUs, Memory: p.Limits.Memory, Operator: p.Egress.Operator}
	if req.Operator {
		for _, prefix := range p.Egress.Private {
			req.AllowPrivate = append(req.AllowPrivate, prefix.String())
		}
	}
	return req
}

// egressSpec returns an egress block that gives e again, together with the same credentials.
func egressSpec(e plan.Egress) *EgressSpec {
	spec := &EgressSpec{
		MaxConnections: e.Budget.Connections, MaxConnectionsPerSecond: e.Budget.ConnectionsPerSecond, MaxBytesSent: exactSize(e.Budget.BytesSent),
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
	for _, r := range e.Rules {
		spec.Rules = append(spec.Rules, RuleSpec{Host: r.Host.String(), Methods: r.Methods, Paths: r.Paths})
	}
	return spec
}

// exactSize writes a size as its String method does, but rounds nothing.
func exactSize(s plan.Size) string { return strconv.FormatInt(int64(s), 10) + "B" }
