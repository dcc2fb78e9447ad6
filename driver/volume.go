package driver

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func mountsOf(task *pb.TaskConfig) (mounts []policy.Mount) {
	for _, m := range task.GetMounts() {
		mounts = append(mounts, policy.Mount{HostPath: m.GetHostPath(), Destination: m.GetTaskPath(), ReadOnly: m.GetReadonly()})
	}
	return mounts
}

// checkVolumes tries each volume, so that a bad one is refused before anything is pulled.
func checkVolumes(volumes []plan.Volume) error {
	for _, v := range volumes {
		dir, err := sandbox.Copy{From: v.HostPath, Within: v.Within}.OpenWithin()
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
			return fmt.Errorf("volume_mount: %q is not a directory on this node", v.HostPath)
		case err != nil:
			return fmt.Errorf("volume_mount: %q must stay within %q, through relative links if any: %w", v.HostPath, v.Within, err)
		}
		dir.Close()
	}
	return nil
}
