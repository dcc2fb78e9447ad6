package ebpf

import "golang.org/x/sys/unix"

// archRules are for the calls that newer architectures do without.
func archRules() map[int]auditRule {
	return map[int]auditRule{
		unix.SYS_OPEN:    open(auditMethodMETHOD_OPEN, path(1), 2),
		unix.SYS_CREAT:   open(auditMethodMETHOD_OPEN, path(1), 0),
		unix.SYS_MKNOD:   file(path(1)),
		unix.SYS_MKDIR:   file(path(1)),
		unix.SYS_RMDIR:   file(path(1)),
		unix.SYS_UNLINK:  file(path(1)),
		unix.SYS_RENAME:  file(path(1), path(2)),
		unix.SYS_LINK:    file(path(2), path(1)),
		unix.SYS_SYMLINK: file(path(2), literal(1)),
		unix.SYS_CHMOD:   file(path(1)),
		unix.SYS_CHOWN:   file(path(1)),
		unix.SYS_LCHOWN:  file(path(1)),
	}
}
