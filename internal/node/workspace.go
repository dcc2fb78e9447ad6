package node

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/moby/sys/user"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/image/layer"
	"github.com/paddock-sandbox/paddock/internal/store/workspacecache"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A workspace with this many files or bytes gets a layer. A smaller one is copied in less time than
// a layer would cost: a VM with a new disk cannot come from the boot cache.
const (
	layerFiles = 1000
	layerBytes = 64 << 20
)

// addWorkspaceLayer puts a large local workspace on top of the config's image. The layer stays in the
// cache until release is called, and then for as long as a sandbox names it. Without one the supervisor
// copies the files, and it is the supervisor that reports and records whatever is wrong with them.
func addWorkspaceLayer(ctx context.Context, host sandbox.Host, config *sandbox.Config, o Options) (release func()) {
	if w := config.Plan.Workspace; w == nil || w.Local == "" {
		return func() {}
	}
	// Not every host has a plugin that prunes. The next start tries again.
	defer host.Workspaces().Prune(host.Caches.OrDefaults().UnusedFor, func() ([]string, error) { return layersInUse(host) }) //nolint:errcheck // see above
	if !canTakeLayer(*config) {
		return func() {}
	}
	source, err := config.OpenWorkspace()
	if err != nil {
		return func() {}
	}
	defer source.Close()
	if !source.HasAtLeast(layerFiles, layerBytes) {
		return func() {}
	}
	file, digest, err := workspaceLayer(ctx, host.Workspaces(), *config, source)
	if err != nil {
		o.say("Copying the workspace file by file, since it cannot be a layer: %q", err)
		return func() {}
	}
	config.Image = config.Image.WithWorkspace(file.Path, image.Workspace{Baseline: digest.Baseline, Warning: source.Warning()})
	return file.Close
}

// canTakeLayer reports whether a sandbox is to get a fresh copy of its workspace, and has a place for one more layer.
func canTakeLayer(c sandbox.Config) bool {
	s := c.Plan.Storage
	hasWorkspace := c.Kept != nil || c.Move != nil || s.Setup != nil && !s.SetupWithoutWorkspace
	// No file can be renamed into a volume, and the overlay in saved memory is mounted already.
	overlaps := slices.ContainsFunc(s.NamedVolumes, func(v plan.NamedVolume) bool { return sandbox.Overlap(v.Path, c.Plan.Workspace.Dir()) })
	return !hasWorkspace && !overlaps && c.Restore == "" && len(c.Image.Layers) <= image.MaxLayers
}

// workspaceLayer returns the layer that has the source's files as they are now.
func workspaceLayer(ctx context.Context, cache workspacecache.Cache, c sandbox.Config, source sandbox.Source) (workspacecache.Layer, workspace.Digest, error) {
	var digest workspace.Digest
	owner, err := taskOwner(c)
	if err != nil {
		return workspacecache.Layer{}, digest, err
	}
	room := min(int64(c.Plan.Limits.Disk), layer.MaxSize)
	newDigester := func() *workspace.Digester { return workspace.NewDigester(c.Vault.Identity.Screen(), room) }
	copyTo := func(w copyWriter) (err error) {
		if err := source.AddTo(cancellable{ctx, w}, room); err != nil {
			return err
		}
		digest, err = w.Finish()
		return err
	}
	file, err := cache.Get(ctx, workspacecache.Source{
		Origin: fmt.Sprintf("%q %q %d:%d", c.Plan.Storage.Namespace, c.WorkspacePath(), owner.UID, owner.GID),
		Digest: func() (string, error) {
			err := copyTo(newDigester())
			return digest.Whole, err
		},
		Write: func(file, scratch *os.File) (string, error) {
			err := layer.Convert(ctx, file, func(archive io.Writer) error {
				w, err := workspace.NewLayerWriter(archive, scratch, newDigester(), owner)
				if err != nil {
					return err
				}
				return copyTo(w)
			})
			return digest.Whole, err
		},
	})
	return file, digest, err
}

// A copyWriter takes a copy of a workspace, and finds its digest.
type copyWriter interface {
	tarfile.Writer
	Finish() (workspace.Digest, error)
}

// A cancellable takes no more content once its context has ended.
type cancellable struct {
	ctx context.Context
	tarfile.Writer
}

func (c cancellable) Write(p []byte) (int, error) {
	if err := context.Cause(c.ctx); err != nil {
		return 0, err
	}
	return c.Writer.Write(p)
}

// taskOwner finds the IDs of the task's user. A layer needs them before there is a guest to
// ask. The guest checks them, and changes the files' owner if it finds others.
func taskOwner(c sandbox.Config) (workspace.Owner, error) {
	passwd, passwdErr := c.Image.PeekFile("etc/passwd")
	group, groupErr := c.Image.PeekFile("etc/group")
	if err := errors.Join(passwdErr, groupErr); err != nil {
		return workspace.Owner{}, fmt.Errorf("read the image's accounts: %w", err)
	}
	found, err := user.GetExecUser(cmp.Or(c.Plan.User, c.Image.Config.User), nil, bytes.NewReader(passwd), bytes.NewReader(group))
	if err != nil {
		return workspace.Owner{}, err
	}
	return workspace.Owner{UID: found.Uid, GID: found.Gid}, nil
}
