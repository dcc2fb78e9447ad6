package seccomp

import (
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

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
