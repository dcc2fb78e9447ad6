package policy

import (
	"cmp"
	"fmt"
	"maps"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// WithSnapshotDefaults returns the request with what it leaves out taken from the plan that made its
// snapshot. The result is judged like any other request, so a snapshot grants nothing:
// hosts and credentials are never inherited, and the image must be permitted afresh.
//
// With memory, the machine must be like the one that was saved, so that is inherited too.
func (r Request) WithSnapshotDefaults(from plan.Plan, memory bool) (Request, error) {
	if img, err := parseImage(r.Spec.Image); r.Spec.Image != "" && (err != nil || img.String() != from.Image) {
		return r, fmt.Errorf("snapshot %s was made from the image %s, not %s: leave the image out", message.Quote(r.Spec.Snapshot), message.Quote(from.Image), message.Quote(r.Spec.Image))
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
