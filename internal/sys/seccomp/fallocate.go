package seccomp

import (
	"fmt"
	"io/fs"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A notification is the kernel's struct seccomp_notif.
type notification struct {
	id            uint64
	thread, flags uint32
	number, arch  uint32
	pointer       uint64
	args          [6]uint64
}

// A response is the kernel's struct seccomp_notif_resp.
type response struct {
	id    uint64
	value int64
	errno int32
	flags uint32
}

// SkipFallocate makes fallocate succeed without effect on one file, for the calling thread
// and all that it starts. On any other file the call is left alone. This process answers the
// calls until their last caller has gone, and its /proc must be that of its pid namespace.
//
// It is no protection, since a caller can swap its descriptor meanwhile. A file that must not
// change has to be open for reading only.
func SkipFallocate(file fs.FileInfo) error {
	fd, err := newFilter().on(notify, unix.SYS_FALLOCATE).otherwise(allow).install(unix.SECCOMP_FILTER_FLAG_NEW_LISTENER)
	if err != nil {
		return err
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		_ = unix.Close(fd)
		return fmt.Errorf("listen to a seccomp filter: %w", err)
	}
	listener := os.NewFile(uintptr(fd), "seccomp listener")
	go func() {
		defer listener.Close()
		conn, _ := listener.SyscallConn() // fails only for a closed file
		_ = conn.Read(func(fd uintptr) bool { return answerPending(fd, file) })
	}()
	return nil
}

// answerPending answers the calls that wait, and reports whether no more can come.
func answerPending(listener uintptr, skipped fs.FileInfo) (done bool) {
	for {
		// Receiving would block, whatever the descriptor's mode.
		state := []unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}
		if _, err := unix.Poll(state, 0); err != nil || state[0].Revents&unix.POLLERR != 0 {
			continue // a signal came
		}
		if state[0].Revents&unix.POLLIN == 0 {
			return state[0].Revents != 0
		}
		var call notification
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&call))); errno != 0 {
			continue // a signal came to either side
		}
		reply := response{id: call.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
		target, err := os.Stat(fmt.Sprintf("/proc/%d/fd/%d", call.thread, int32(call.args[0])))
		if err == nil && os.SameFile(target, skipped) {
			reply.flags = 0
		}
		for errno := unix.EINTR; errno == unix.EINTR; { // any other error means that the caller no longer waits
			_, _, errno = unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&reply)))
		}
	}
}
