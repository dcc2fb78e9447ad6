package seccomp

import (
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const newNamespaces = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET |
	unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP

// A Profile describes the filter of a workload.
type Profile struct {
	// Deny lists calls to refuse besides the usual ones.
	Deny []uint32
	// Privileged refuses no more than Deny and what the audit could not follow.
	Privileged bool
}

// Filter lets ordinary programs, compilers, debuggers and browsers work. It closes
// the ways out of the sandbox's namespaces, the way to the host (vsock), and the
// parts of the kernel that exploits favour and programs can do without.
func (p Profile) Filter() Filter {
	f := newFilter().
		// Neither a filter nor the audit can see what these are asked to do. Their users fall back.
		on(missing, unix.SYS_CLONE3, unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_IO_URING_REGISTER).
		on(refuse, p.Deny...)
	if p.Privileged {
		return f.otherwise(allow)
	}
	families := []uint32{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK}
	return f.
		onArg(unix.SYS_SOCKET, bpf.JumpEqual, families, allow, refuse).
		onArg(unix.SYS_SOCKETPAIR, bpf.JumpEqual, families, allow, refuse).
		onArg(unix.SYS_CLONE, bpf.JumpBitsSet, []uint32{newNamespaces}, refuse, allow).
		onArg(unix.SYS_UNSHARE, bpf.JumpBitsSet, []uint32{newNamespaces | unix.CLONE_NEWTIME}, refuse, allow).
		on(refuse, unix.SYS_SETNS, unix.SYS_MOUNT, unix.SYS_UMOUNT2, unix.SYS_PIVOT_ROOT, unix.SYS_OPEN_TREE,
			unix.SYS_MOVE_MOUNT, unix.SYS_MOUNT_SETATTR, unix.SYS_FSOPEN, unix.SYS_FSCONFIG, unix.SYS_FSMOUNT,
			unix.SYS_FSPICK, unix.SYS_OPEN_BY_HANDLE_AT).
		on(refuse, unix.SYS_INIT_MODULE, unix.SYS_FINIT_MODULE, unix.SYS_DELETE_MODULE, unix.SYS_KEXEC_LOAD,
			unix.SYS_KEXEC_FILE_LOAD, unix.SYS_SWAPON, unix.SYS_SWAPOFF, unix.SYS_ACCT, unix.SYS_SYSLOG,
			unix.SYS_QUOTACTL, unix.SYS_QUOTACTL_FD).
		on(refuse, unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN, unix.SYS_USERFAULTFD, unix.SYS_FANOTIFY_INIT,
			unix.SYS_ADD_KEY, unix.SYS_REQUEST_KEY, unix.SYS_KEYCTL).
		otherwise(allow)
}

// Gateway permits what the Go runtime needs to serve and dial TCP. It cannot open
// a file, start a program, listen, or reach a Unix socket.
func Gateway() Filter {
	return newFilter().
		onArg(unix.SYS_SOCKET, bpf.JumpEqual, []uint32{unix.AF_INET, unix.AF_INET6}, allow, refuse).
		onArg(unix.SYS_CLONE, bpf.JumpBitsSet, []uint32{unix.CLONE_THREAD}, allow, refuse).
		on(missing, unix.SYS_CLONE3).
		on(allow, unix.SYS_READ, unix.SYS_WRITE, unix.SYS_READV, unix.SYS_WRITEV, unix.SYS_PREAD64, unix.SYS_CLOSE,
			unix.SYS_FCNTL, unix.SYS_FSTAT, unix.SYS_SPLICE, unix.SYS_PIPE2, unix.SYS_EVENTFD2,
			unix.SYS_EPOLL_CREATE1, unix.SYS_EPOLL_CTL, unix.SYS_EPOLL_PWAIT, unix.SYS_PPOLL).
		on(allow, unix.SYS_ACCEPT4, unix.SYS_CONNECT, unix.SYS_SHUTDOWN, unix.SYS_RECVFROM, unix.SYS_RECVMSG,
			unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_GETSOCKNAME, unix.SYS_GETPEERNAME, unix.SYS_GETSOCKOPT,
			unix.SYS_SETSOCKOPT).
		on(allow, unix.SYS_MMAP, unix.SYS_MUNMAP, unix.SYS_MPROTECT, unix.SYS_MADVISE, unix.SYS_BRK).
		on(allow, unix.SYS_FUTEX, unix.SYS_NANOSLEEP, unix.SYS_CLOCK_NANOSLEEP, unix.SYS_CLOCK_GETTIME,
			unix.SYS_SCHED_YIELD, unix.SYS_SCHED_GETAFFINITY, unix.SYS_GETPID, unix.SYS_GETTID, unix.SYS_TGKILL,
			unix.SYS_RT_SIGACTION, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGRETURN, unix.SYS_SIGALTSTACK,
			unix.SYS_RESTART_SYSCALL, unix.SYS_SET_ROBUST_LIST, unix.SYS_RSEQ, unix.SYS_GETRANDOM, unix.SYS_UNAME,
			unix.SYS_EXIT, unix.SYS_EXIT_GROUP).
		otherwise(refuse)
}

// StdinForWritableOpens returns a filter under which openat, with O_RDWR and no other
// flag, opens nothing and returns descriptor 0. It is for a program that asks to write
// a file that it has only to read, and must not be able to write.
func StdinForWritableOpens() Filter {
	const offsetFlags = offsetArg0 + 2*8
	return append(newFilter(),
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.SYS_OPENAT, SkipFalse: 3},
		bpf.LoadAbsolute{Off: offsetFlags, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.O_RDWR, SkipFalse: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO}, // with no error number, the call returns zero
	).otherwise(allow)
}
