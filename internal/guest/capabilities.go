package guest

import (
	"errors"

	"golang.org/x/sys/unix"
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

// launchCapabilities are what the launcher needs for its last two steps.
//
// CAP_SYS_ADMIN installs a seccomp filter without no_new_privs, which would break sudo and
// file capabilities. CAP_SYS_NICE moves the launcher's other threads into the workload's
// cgroup: they still have every capability, and the cpuset controller of Linux 6.1 does
// not let a less privileged thread move them without it.
const launchCapabilities uint64 = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_SYS_NICE

// limitCapabilities bounds what this thread has after execve, and what it uses until
// then. Like the two functions below, it changes only the calling thread.
func limitCapabilities(kept uint64) error {
	for c := uintptr(0); ; c++ {
		if kept>>c&1 == 1 {
			continue
		}
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, c, 0, 0, 0); errors.Is(err, unix.EINVAL) {
			break // past the kernel's last
		} else if err != nil {
			return err
		}
	}
	sets := [2]unix.CapUserData{{Effective: uint32(kept), Permitted: uint32(kept | launchCapabilities)}}
	return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
}

// raiseCapabilities makes some of the permitted ones effective. Execve derives capabilities
// afresh from the bounding set and the user, so the command does not inherit them.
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
