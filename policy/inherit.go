package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Inherit returns the request with what it leaves out taken from the plan that made its
// snapshot. The result is judged like any other request, so a snapshot grants nothing:
// hosts and credentials are never inherited, and the image must be permitted afresh.
//
// With memory, the machine must be like the one that was saved, so that is inherited too.
func (r Request) Inherit(from Plan, memory bool) (Request, error) {
	if img, err := parseImage(r.Spec.Image); r.Spec.Image != "" && (err != nil || img.String() != from.Image) {
		return r, fmt.Errorf("snapshot %s was made from the image %s, not %s: leave the image out", quote(r.Spec.Snapshot), quote(from.Image), quote(r.Spec.Image))
	}
	r.Spec.Image = from.Image
	r.User, r.Spec.WorkDir = cmp.Or(r.User, from.User), cmp.Or(r.Spec.WorkDir, from.WorkDir)
	env := from.OwnEnv()
	maps.Copy(env, r.Env)
	r.Env = env
	if !memory {
		r.DefaultIsolation = cmp.Or(r.DefaultIsolation, from.Isolation)
		return r, nil
	}

	r.Spec.Isolation = cmp.Or(r.Spec.Isolation, string(from.Isolation))
	r.CPUs, r.Memory = cmp.Or(r.CPUs, from.Limits.CPUs), cmp.Or(r.Memory, from.Limits.Memory)
	limits := orZero(r.Spec.Limits)
	limits.Disk = cmp.Or(limits.Disk, from.Limits.Disk.exact())
	limits.Pids = cmp.Or(limits.Pids, from.Limits.Pids)
	r.Spec.Limits = &limits
	r.Spec.Privileged = r.Spec.Privileged || from.Privileged
	r.Spec.Audit = cmp.Or(r.Spec.Audit, &AuditSpec{Level: string(from.Audit.Level)})
	if len(orZero(r.Spec.Syscalls).Deny) == 0 {
		r.Spec.Syscalls = &SyscallsSpec{Deny: from.DenySyscalls}
	}
	return r, nil
}

// OwnEnv returns the variables that the job chose: not the placeholders of its
// credentials, nor those by which Nomad describes one allocation.
func (p Plan) OwnEnv() map[string]string {
	env := map[string]string{}
	for name, value := range p.Env {
		if !strings.HasPrefix(name, "NOMAD_") {
			env[name] = value
		}
	}
	for _, c := range p.Credentials {
		for _, name := range c.Variables() {
			delete(env, name)
		}
	}
	return env
}

// ForSetup returns the plan of the sandbox that runs the set-up command. It has nothing
// of one task in particular, so that its result serves all whose plans give the same.
func (p Plan) ForSetup() Plan {
	p.Entrypoint, p.Command = []string{""}, p.Storage.Setup
	p.Storage.Setup, p.Storage.Volumes, p.Verifier, p.Artifacts = nil, nil, nil, nil
	p.Volumes = slices.DeleteFunc(slices.Clone(p.Volumes), func(v Volume) bool { return v.Writable })
	p.Idle, p.Env = Idle{}, maps.Clone(p.Env)
	maps.DeleteFunc(p.Env, func(name, _ string) bool {
		return strings.HasPrefix(name, "NOMAD_") && name != "NOMAD_TASK_DIR" && name != "NOMAD_ALLOC_DIR"
	})
	return p
}
