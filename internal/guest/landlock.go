package guest

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// confineToRoot has Landlock keep the calling thread and its descendants to the
// files under its root. A descriptor or a flaw that
// leads elsewhere is then of no use. Landlock libraries confine the whole process,
// which would include the agent.
func confineToRoot() error {
	const everything = unix.LANDLOCK_ACCESS_FS_REFER<<1 - 1 // the rights of ABI 2
	root, err := os.Open("/")
	if err != nil {
		return err
	}
	defer root.Close()

	attr := unix.LandlockRulesetAttr{Handled_access_fs: everything}
	ruleset, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr), 0)
	if errno != 0 {
		return fmt.Errorf("create Landlock ruleset: %w", errno)
	}
	defer unix.Close(int(ruleset))

	rule := unix.LandlockPathBeneathAttr{Parent_fd: int32(root.Fd()), Allowed_access: everything &^ unix.LANDLOCK_ACCESS_FS_MAKE_BLOCK}
	_, _, errno = unix.Syscall6(unix.SYS_LANDLOCK_ADD_RULE, ruleset, unix.LANDLOCK_RULE_PATH_BENEATH, uintptr(unsafe.Pointer(&rule)), 0, 0, 0)
	if errno != 0 {
		return fmt.Errorf("add Landlock rule: %w", errno)
	}
	if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0, 0); errno != 0 {
		return fmt.Errorf("apply Landlock: %w", errno)
	}
	return nil
}
