package jail

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// UserNamespaceSize is how many user and group IDs a namespace sandbox has.
const UserNamespaceSize = 65536

const (
	// firstID starts a range that neither useradd nor systemd hands out.
	firstID   = 0x7000_0000
	blockSize = UserNamespaceSize + 1
	blocks    = 4000
	// leaseFile has a byte for each block, which its holder locks. It is the same
	// for every state directory, since IDs belong to the host.
	leaseFile = "/run/paddock.ids"
)

// IDs is a block of user and group IDs that no other sandbox is using.
type IDs struct {
	// Machine is the VMM's ID, or the first of a user namespace's.
	Machine int
	Gateway int
	lease   *os.File
}

// LeaseIDs holds a block of IDs until it is closed or this process ends.
func LeaseIDs() (*IDs, error) {
	lease, err := os.OpenFile(leaseFile, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, fmt.Errorf("lease user IDs: %w", err)
	}
	// From the first block on, each start would try those of all the other sandboxes.
	from := rand.N(blocks)
	for i := range blocks {
		block := (from + i) % blocks
		lock := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(block), Len: 1}
		err := unix.FcntlFlock(lease.Fd(), unix.F_OFD_SETLK, &lock)
		if err == nil {
			first := firstID + block*blockSize
			return &IDs{Machine: first, Gateway: first + UserNamespaceSize, lease: lease}, nil
		}
		if !errors.Is(err, unix.EAGAIN) {
			_ = lease.Close()
			return nil, fmt.Errorf("lock %s: %w", leaseFile, err)
		}
	}
	_ = lease.Close()
	return nil, fmt.Errorf("this host already runs %d sandboxes, which is the limit", blocks)
}

// Close gives the IDs back.
func (ids *IDs) Close() error { return ids.lease.Close() }

func idMap(from, first int) []syscall.SysProcIDMap {
	return []syscall.SysProcIDMap{{ContainerID: from, HostID: first, Size: UserNamespaceSize}}
}

// IDMapping returns a user namespace for making id-mapped mounts, on which what is stored as
// owned by the ID from belongs to root of the jail whose ID is first.
func IDMapping(from, first int) (*os.File, error) {
	// Only a new process can have a new user namespace. What it runs does not
	// matter, since its namespace can be opened until it has been waited for.
	holder, err := os.StartProcess("/proc/self/exe", []string{"paddock", "version"}, &os.ProcAttr{
		Env: []string{},
		Sys: &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER, UidMappings: idMap(from, first), GidMappings: idMap(from, first)},
	})
	if err != nil {
		return nil, fmt.Errorf("create user namespace: %w", err)
	}
	defer func() {
		_ = holder.Kill()
		_, _ = holder.Wait()
	}()
	return os.Open(fmt.Sprintf("/proc/%d/ns/user", holder.Pid))
}
