package policy

import "strconv"

// Request returns a request for another sandbox like the plan's, but for what starts it:
// its image, command, environment, files and volumes. Like any other, the request gets
// only what its own profile permits.
func (p Plan) Request() Request {
	spec := Spec{
		Isolation: string(p.Isolation), WorkDir: p.WorkDir, Privileged: p.Privileged,
		Egress: p.Egress.spec(), Audit: &AuditSpec{Level: string(p.Audit.Level)}, Syscalls: &SyscallsSpec{Deny: p.DenySyscalls},
		Limits: &LimitsSpec{
			Timeout: formatDuration(p.Limits.Timeout), Disk: p.Limits.Disk.exact(), Output: p.Limits.Output.exact(), Pids: p.Limits.Pids,
		},
	}
	if p.Limits.CPUTime > 0 {
		spec.Limits.CPUTime = formatDuration(p.Limits.CPUTime)
	}
	if p.Idle.Timeout > 0 {
		spec.Idle = &IdleSpec{Timeout: formatDuration(p.Idle.Timeout), Action: string(p.Idle.Action)}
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

// spec returns an egress block that gives e again, together with the same credentials.
func (e Egress) spec() *EgressSpec {
	spec := &EgressSpec{
		MaxConnections: e.Budget.Connections, MaxConnectionsPerSecond: e.Budget.ConnectionsPerSecond, MaxBytesSent: e.Budget.BytesSent.exact(),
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

// exact is like String, but rounds nothing.
func (s Size) exact() string { return strconv.FormatInt(int64(s), 10) + "B" }
