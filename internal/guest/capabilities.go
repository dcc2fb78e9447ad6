package guest

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/fork"
	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
)

// capabilities are the most that root has on the host's kernel: enough to install
// packages and change users. CAP_SYS_BOOT only ends its own pid namespace.
const capabilities uint64 = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID |
	1<<unix.CAP_KILL | 1<<unix.CAP_SETGID | 1<<unix.CAP_SETUID | 1<<unix.CAP_SETPCAP | 1<<unix.CAP_SETFCAP |
	1<<unix.CAP_NET_BIND_SERVICE | 1<<unix.CAP_NET_RAW | 1<<unix.CAP_SYS_CHROOT | 1<<unix.CAP_SYS_BOOT |
	1<<unix.CAP_AUDIT_WRITE

// vmCapabilities are those of root in a VM. Of the rest, CAP_SYS_ADMIN would mount the agent's
// devices, CAP_SYS_PTRACE would take over init, and CAP_SYS_NICE or CAP_SYS_RESOURCE would
// starve the audit.
const vmCapabilities = capabilities | 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_NET_BROADCAST | 1<<unix.CAP_IPC_LOCK |
	1<<unix.CAP_IPC_OWNER | 1<<unix.CAP_SYS_TIME | 1<<unix.CAP_LEASE

func rootCapabilities(inVM bool) uint64 {
	if inVM {
		return vmCapabilities
	}
	return capabilities
}

// boundCapabilities limits what this thread's descendants have after execve. Like the three
// functions below, it changes only the calling thread.
func boundCapabilities(kept uint64) error {
	for c := uintptr(0); ; c++ {
		if kept>>c&1 == 1 {
			continue
		}
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, c, 0, 0, 0); errors.Is(err, unix.EINVAL) {
			return nil // past the kernel's last
		} else if err != nil {
			return err
		}
	}
}

// limitCapabilities limits what this thread can do itself.
func limitCapabilities(kept uint64) error { return unix.Capset(capabilitySets(kept)) }

func capabilitySets(kept uint64) (*unix.CapUserHeader, *unix.CapUserData) {
	sets := [2]unix.CapUserData{{Effective: uint32(kept), Permitted: uint32(kept)}}
	return &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]
}

// raiseCapabilities makes some of the permitted ones effective.
func raiseCapabilities(raised uint64) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	sets[0].Effective |= uint32(raised)
	return unix.Capset(&header, &sets[0])
}

// changeUser leaves a user other than root no effective capability.
func changeUser(user account) error {
	if err := unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0); err != nil {
		return err
	}
	if err := unix.Setgroups(user.Groups); err != nil {
		return err
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETGID, uintptr(user.GID), 0, 0); errno != 0 {
		return errno
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETUID, uintptr(user.UID), 0, 0); errno != 0 {
		return errno
	}
	// A change of user resets this, and the other threads are still privileged.
	return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
}

// addChangeOfUser has a child take a command's user and capabilities. It also keeps CAP_SYS_ADMIN, to install
// a seccomp filter without no_new_privs, which would break sudo and file capabilities. That keeps
// the workload from tracing it too. Execve derives capabilities afresh, from the bounding set and the user.
func addChangeOfUser(s *fork.Script, user account, profile seccomp.Profile) {
	purpose := fmt.Sprintf("become user %d", user.UID)
	groups := make([]uint32, len(user.Groups)+1)
	for i, group := range user.Groups {
		groups[i] = uint32(group)
	}
	s.Call(purpose, unix.SYS_PRCTL, unix.PR_SET_KEEPCAPS, 1)
	s.Call(purpose, unix.SYS_SETGROUPS, uintptr(len(user.Groups)), fork.Pointer(s, &groups[0]))
	s.Call(purpose, unix.SYS_SETGID, uintptr(user.GID))
	s.Call(purpose, unix.SYS_SETUID, uintptr(user.UID))
	s.Call(purpose, unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, 0) // it has a copy of the agent's memory

	kept := uint64(1 << unix.CAP_SYS_ADMIN)
	if user.UID == 0 {
		if profile.Privileged {
			return
		}
		kept |= rootCapabilities(profile.VM)
	}
	header, sets := capabilitySets(kept)
	s.Call("limit capabilities", unix.SYS_CAPSET, fork.Pointer(s, header), fork.Pointer(s, sets))
}
