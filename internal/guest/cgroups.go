package guest

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/fork"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

const cgroupDir = "/sys/fs/cgroup"

// A workloadCgroup is the way into the cgroup of the workload's commands.
type workloadCgroup struct {
	dir *os.File // of version 2
	// joinFiles are those of [cgroup.Group.OpenJoinFiles].
	joinFiles []*os.File
}

func openWorkloadCgroup(joinFiles []*os.File) (workloadCgroup, error) {
	dir, err := os.Open(filepath.Join(agent.CgroupDir, cgroup.ShownUnified))
	return workloadCgroup{dir, joinFiles}, err
}

// startInside has a child born in the version 2 cgroup, since moving it there would wait out
// an RCU grace period. Entering those of version 1 has no such wait.
func (g workloadCgroup) startInside(script *fork.Script, stdio [3]*os.File) (*fork.Child, error) {
	child, err := script.Start(fork.Attr{Cgroup: g.dir, Join: g.joinFiles[:len(g.joinFiles)-1], Stdio: stdio})
	if errors.Is(err, unix.EAGAIN) {
		// The workload is at its limit of processes, which does not apply to one that moves in.
		return script.Start(fork.Attr{Join: g.joinFiles, Stdio: stdio})
	}
	return child, err
}

// mountCgroups shows the workload its own cgroup, read-only, where runtimes look for their limits.
func mountCgroups() error {
	return mount.Bind(filepath.Join(agent.CgroupDir, cgroup.ShownUsual), "."+cgroupDir, unix.MOUNT_ATTR_RDONLY)
}
