package driver

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

func mountsOf(task *pb.TaskConfig) (mounts []policy.Mount) {
	for _, m := range task.GetMounts() {
		mounts = append(mounts, policy.Mount{HostPath: m.GetHostPath(), Destination: m.GetTaskPath(), ReadOnly: m.GetReadonly()})
	}
	return mounts
}

// copiesOf says how volumes get into a sandbox. It tries each, so that a bad one is
// refused before anything is pulled, and a missing one is not taken for empty.
func copiesOf(volumes []policy.Volume) (copies []sandbox.Copy, err error) {
	for _, v := range volumes {
		c := sandbox.Copy{From: v.HostPath, To: v.Destination, Within: v.Within}
		dir, err := c.OpenWithin()
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
			return nil, fmt.Errorf("volume_mount: %q is not a directory on this node", v.HostPath)
		case err != nil:
			return nil, fmt.Errorf("volume_mount: %q must stay within %q, through relative links if any: %w", v.HostPath, v.Within, err)
		}
		dir.Close()
		copies = append(copies, c)
	}
	return copies, nil
}
