package audit

import (
	"slices"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// explainDenial says why the profile's filter failed a system call with errno.
func explainDenial(p seccomp.Profile, call uint32, errno syscall.Errno) (code plan.DenialCode, reason string) {
	switch {
	case errno == syscall.ENOSYS:
		return plan.DenySyscallUnauditable, "no sandbox has this call, which the audit could not follow"
	case slices.Contains(p.Deny, call):
		return plan.DenySyscallListed, "the job lists it in syscalls.deny"
	}
	return plan.DenySyscallPrivileged, "only a privileged task may make this call"
}
