package snapshot

import (
	"cmp"
	"context"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/store/image"
)

// Push sends the snapshot's files to a registry as an OCI image, and returns the image's
// reference. It leaves out the command and the environment, which may be private.
func (s *Snapshot) Push(ctx context.Context, images *image.Store, to string) (string, error) {
	if s.Disk == nil {
		return "", fmt.Errorf("%s holds only a VM, which stays on its node", s.Ref)
	}
	export := image.Export{Image: *s.Disk, Base: s.Plan.Image, Created: s.CreatedAt, CreatedBy: "paddock snapshot " + s.Name}
	export.Config.User = cmp.Or(s.Plan.User, export.Config.User)
	export.Config.WorkingDir = cmp.Or(s.Plan.WorkDir, export.Config.WorkingDir)
	return images.Push(ctx, export, to)
}
