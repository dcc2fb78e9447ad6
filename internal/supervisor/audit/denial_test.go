package audit

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestDeniedCallsHaveTheCodeOfTheirCause(t *testing.T) {
	profile := seccomp.Profile{Deny: []uint32{unix.SYS_GETPGID}}
	for call, want := range map[uint32]plan.DenialCode{
		unix.SYS_GETPGID:        plan.DenySyscallListed,
		unix.SYS_BPF:            plan.DenySyscallPrivileged,
		unix.SYS_IO_URING_SETUP: plan.DenySyscallUnauditable,
	} {
		if got, _ := explainDenial(profile, call, profile.Filter().Errno(call, 0)); got != want {
			t.Errorf("call %d has the code %q, want %q", call, got, want)
		}
	}
}
