// Package seccomp holds the system-call filters of the workload, the gateway and the VMMs.
package seccomp

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Offsets into the kernel's struct seccomp_data, on a little-endian machine.
const (
	offsetNumber = 0
	offsetArch   = 4
	offsetArg0   = 16
)

// newest is the latest system call that the filters take into account. Later ones
// fail as they would on an older kernel, which programs are ready for.
const newest = unix.SYS_MSEAL

type action uint32

const (
	allow   action = unix.SECCOMP_RET_ALLOW
	refuse  action = unix.SECCOMP_RET_ERRNO | action(unix.EPERM)
	missing action = unix.SECCOMP_RET_ERRNO | action(unix.ENOSYS)
	notify  action = unix.SECCOMP_RET_USER_NOTIF
)

// A Filter is a program for the kernel, built from rules of which the first that
// matches decides.
type Filter []bpf.Instruction

// newFilter starts a filter that no other architecture's calls get past, since
// their numbers mean other things.
func newFilter() Filter {
	return append(Filter{
		bpf.LoadAbsolute{Off: offsetArch, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: auditArch, SkipTrue: 1},
		bpf.RetConstant{Val: unix.SECCOMP_RET_KILL_PROCESS},
	}, loadNumber()...)
}

// loadNumber starts the rules for one architecture.
func loadNumber() Filter {
	return Filter{
		bpf.LoadAbsolute{Off: offsetNumber, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpGreaterThan, Val: newest, SkipFalse: 1}, // x32 calls too
		bpf.RetConstant{Val: uint32(missing)},
	}
}

// orFor returns a filter that leaves the calls of an architecture to other. Both must have ended.
func (f Filter) orFor(arch uint32, other Filter) Filter {
	return slices.Concat(Filter{
		bpf.LoadAbsolute{Off: offsetArch, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: arch, SkipFalse: 1},
		bpf.Jump{Skip: uint32(len(f))},
	}, f, other)
}

// on adds a rule for some calls.
func (f Filter) on(then action, calls ...uint32) Filter {
	for _, call := range calls {
		f = append(f, bpf.JumpIf{Cond: bpf.JumpEqual, Val: call, SkipFalse: 1}, bpf.RetConstant{Val: uint32(then)})
	}
	return f
}

// onArg adds a rule for a call that depends on whether its first argument passes
// the test against any of the values.
func (f Filter) onArg(call uint32, test bpf.JumpTest, values []uint32, then, otherwise action) Filter {
	return f.onMaskedArg(call, math.MaxUint32, test, values, then, otherwise)
}

// onMaskedArg is onArg for some of the argument's bits.
func (f Filter) onMaskedArg(call, mask uint32, test bpf.JumpTest, values []uint32, then, otherwise action) Filter {
	f = append(f,
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: call, SkipFalse: uint8(len(values) + 4)},
		bpf.LoadAbsolute{Off: offsetArg0, Size: 4},
		bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: mask})
	for i, value := range values {
		f = append(f, bpf.JumpIf{Cond: test, Val: value, SkipTrue: uint8(len(values) - i)})
	}
	return append(f, bpf.RetConstant{Val: uint32(otherwise)}, bpf.RetConstant{Val: uint32(then)})
}

// otherwise ends the filter.
func (f Filter) otherwise(then action) Filter { return append(f, bpf.RetConstant{Val: uint32(then)}) }

// Errno returns the error that the filter gives a call of this architecture, or zero.
func (f Filter) Errno(call uint32, arg0 uint64) unix.Errno {
	return unix.Errno(f.decide(auditArch, call, arg0) & unix.SECCOMP_RET_DATA)
}

func (f Filter) decide(arch, call uint32, arg0 uint64) action {
	// This machine is made for packets, and so loads big-endian words.
	var data [offsetArg0 + 4]byte
	binary.BigEndian.PutUint32(data[offsetNumber:], call)
	binary.BigEndian.PutUint32(data[offsetArch:], arch)
	binary.BigEndian.PutUint32(data[offsetArg0:], uint32(arg0))
	machine, err := bpf.NewVM(f)
	if err != nil {
		return allow // the kernel would not have taken it either
	}
	verdict, _ := machine.Run(data[:])
	return action(verdict)
}

// Program returns the filter as the kernel takes it.
func (f Filter) Program() (*unix.SockFprog, error) {
	raw, err := bpf.Assemble(f)
	if err != nil {
		return nil, fmt.Errorf("assemble seccomp filter: %w", err)
	}
	return &unix.SockFprog{Len: uint16(len(raw)), Filter: (*unix.SockFilter)(unsafe.Pointer(&raw[0]))}, nil
}

// Install applies the filter to every thread of this process and to all that it
// starts. It cannot be undone. The caller needs CAP_SYS_ADMIN or no_new_privs.
func (f Filter) Install() error {
	_, err := f.install(unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH)
	return err
}

// InstallOnThread is Install for a locked thread that is about to call execve. The
// runtime's other threads, which that ends, stay free to make any call.
func (f Filter) InstallOnThread() error {
	_, err := f.install(0)
	return err
}

// install returns a listener's descriptor, if the flags ask for one.
func (f Filter) install(flags uintptr) (listener int, err error) {
	program, err := f.Program()
	if err != nil {
		return 0, err
	}
	fd, _, errno := unix.RawSyscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(program)))
	if errno != 0 {
		return 0, fmt.Errorf("install seccomp filter: %w", errno)
	}
	return int(fd), nil
}
