package ebpf

import (
	"maps"

	"golang.org/x/sys/unix"
)

// An operand says which arguments, counted from 1, make up a name.
type operand struct {
	dir, text uint8
	literal   bool
}

func path(text uint8) operand        { return operand{text: text} }
func pathAt(dir, text uint8) operand { return operand{dir: dir, text: text} }
func literal(text uint8) operand     { return operand{text: text, literal: true} }

// descriptor is an open file, which every such call takes first.
var descriptor = operand{dir: 1}

func rule(method auditMethod, operands ...operand) auditRule {
	r := auditRule{Method: uint8(method)}
	for i, o := range operands {
		r.Names[i].Dir, r.Names[i].Text = o.dir, o.text
		if o.literal {
			r.Names[i].Literal = 1
		}
	}
	return r
}

func file(operands ...operand) auditRule      { return rule(auditMethodMETHOD_FILE, operands...) }
func sensitive(operands ...operand) auditRule { return rule(auditMethodMETHOD_CALL, operands...) }

func open(method auditMethod, name operand, flags uint8) auditRule {
	r := rule(method, name)
	r.Flags = flags
	return r
}

// rules returns what the probes do with each system call, by its number.
func rules() (table [CountedCalls]auditRule) {
	all := map[int]auditRule{
		unix.SYS_OPENAT:    open(auditMethodMETHOD_OPEN, pathAt(1, 2), 3),
		unix.SYS_OPENAT2:   open(auditMethodMETHOD_OPEN_HOW, pathAt(1, 2), 3),
		unix.SYS_TRUNCATE:  file(path(1)),
		unix.SYS_MKNODAT:   file(pathAt(1, 2)),
		unix.SYS_MKDIRAT:   file(pathAt(1, 2)),
		unix.SYS_UNLINKAT:  file(pathAt(1, 2)),
		unix.SYS_RENAMEAT:  file(pathAt(1, 2), pathAt(3, 4)),
		unix.SYS_RENAMEAT2: file(pathAt(1, 2), pathAt(3, 4)),
		unix.SYS_LINKAT:    file(pathAt(3, 4), pathAt(1, 2)),
		unix.SYS_SYMLINKAT: file(pathAt(2, 3), literal(1)),
		unix.SYS_FCHMOD:    file(descriptor),
		unix.SYS_FCHMODAT:  file(pathAt(1, 2)),
		unix.SYS_FCHMODAT2: file(pathAt(1, 2)),
		unix.SYS_FCHOWN:    file(descriptor),
		unix.SYS_FCHOWNAT:  file(pathAt(1, 2)),
		// An access list sets the mode too, and is how cp -p and sed -i do that.
		unix.SYS_SETXATTR:  file(path(1), literal(2)),
		unix.SYS_LSETXATTR: file(path(1), literal(2)),
		unix.SYS_FSETXATTR: file(descriptor, literal(2)),

		unix.SYS_CONNECT: rule(auditMethodMETHOD_CONNECT, literal(2)),
		unix.SYS_BIND:    rule(auditMethodMETHOD_BIND, literal(2)),
		unix.SYS_LISTEN:  rule(auditMethodMETHOD_BIND),

		unix.SYS_CLONE3: rule(auditMethodMETHOD_PROBE),
		unix.SYS_CLONE:  rule(auditMethodMETHOD_CLONE),
		unix.SYS_PTRACE: rule(auditMethodMETHOD_PTRACE),
		unix.SYS_PRCTL:  rule(auditMethodMETHOD_PRCTL),

		unix.SYS_MOUNT:        sensitive(path(2), literal(1)),
		unix.SYS_UMOUNT2:      sensitive(path(1)),
		unix.SYS_MOVE_MOUNT:   sensitive(pathAt(3, 4)),
		unix.SYS_OPEN_TREE:    sensitive(pathAt(1, 2)),
		unix.SYS_FSOPEN:       sensitive(literal(1)),
		unix.SYS_FINIT_MODULE: sensitive(descriptor),
		// Once these have returned, their paths are no longer looked up from the same root.
		unix.SYS_CHROOT:        sensitive(literal(1)),
		unix.SYS_PIVOT_ROOT:    sensitive(literal(1), literal(2)),
		unix.SYS_DELETE_MODULE: sensitive(literal(1)),
	}
	for _, call := range []int{
		unix.SYS_UNSHARE, unix.SYS_SETNS, unix.SYS_FSMOUNT, unix.SYS_FSPICK, unix.SYS_MOUNT_SETATTR, unix.SYS_OPEN_BY_HANDLE_AT,
		unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN, unix.SYS_INIT_MODULE, unix.SYS_KEXEC_LOAD, unix.SYS_KEXEC_FILE_LOAD, unix.SYS_REBOOT,
		unix.SYS_SETUID, unix.SYS_SETREUID, unix.SYS_SETRESUID, unix.SYS_SETGID, unix.SYS_SETREGID, unix.SYS_SETRESGID,
		unix.SYS_SETFSUID, unix.SYS_SETFSGID, unix.SYS_SETGROUPS, unix.SYS_CAPSET, unix.SYS_SECCOMP,
		unix.SYS_KILL, unix.SYS_RT_SIGQUEUEINFO, unix.SYS_PIDFD_SEND_SIGNAL, unix.SYS_PIDFD_GETFD, unix.SYS_PROCESS_VM_WRITEV,
	} {
		all[call] = sensitive()
	}
	maps.Copy(all, archRules())
	for call, r := range all {
		table[call] = r
	}
	return table
}
