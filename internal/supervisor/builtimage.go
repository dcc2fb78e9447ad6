package supervisor

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// handleImages serves the operations by which a build keeps its results in the node's store.
func (s *snapshotter) handleImages(mux wire.Mux) {
	control.FindImage.Handle(mux, s.findImage)
	control.LockImage.HandleStream(mux, func(ctx context.Context, name string, stream *wire.Stream) error {
		if err := checkImageName(name); err != nil {
			return err
		}
		ctx = stream.UntilHangUp(ctx)
		unlock, err := s.config.Host.Snapshots().Lock(ctx, s.config.SnapshotRef(name), nil)
		if err != nil {
			return err
		}
		defer unlock()
		if err := stream.Send(wire.None{}); err != nil {
			return err
		}
		<-ctx.Done()
		return nil
	})
	control.SaveImage.Handle(mux, func(ctx context.Context, req control.SaveImageRequest) (control.Image, error) {
		img, err := s.saveImage(ctx, req)
		return img, sanitize(err)
	})
}

func checkImageName(name string) error {
	if !plan.IsBuildResult(name) || plan.CheckSnapshotName(name) != nil {
		return wire.Invalid.Errorf("%.200q names neither a built image nor a step", name)
	}
	return nil
}

// openImage keeps what jobs have built out of the operator's builds, which may use the same namespace.
func (s *snapshotter) openImage(ctx context.Context, name string) (*snapshot.Snapshot, error) {
	if err := checkImageName(name); err != nil {
		return nil, err
	}
	snap, err := s.config.Host.Snapshots().Open(ctx, s.config.SnapshotRef(name))
	if err != nil {
		return nil, err
	}
	if snap.Disk == nil || s.config.Plan.Egress.Operator && !snap.Plan.Egress.Operator {
		snap.Close()
		return nil, fmt.Errorf("%s %w", snap.Ref, snapshot.ErrNotFound)
	}
	return snap, nil
}

func (s *snapshotter) findImage(ctx context.Context, name string) (control.Image, error) {
	snap, err := s.openImage(ctx, name)
	if err != nil {
		return control.Image{}, err
	}
	defer snap.Close()
	return snap.AsImage(), nil
}

func (s *snapshotter) saveImage(ctx context.Context, req control.SaveImageRequest) (control.Image, error) {
	if req.From != "" {
		return s.copyImage(ctx, req)
	}
	c := s.config
	storage := c.Plan.Storage
	if c.Restore != "" || c.Kept != nil || c.Pristine != nil || len(c.InputPaths())+len(storage.NamedVolumes)+len(c.Image.Mounts) > 0 {
		return control.Image{}, wire.Invalid.Errorf("an image cannot be made of a sandbox that has inputs, volumes or image mounts, or that goes on from another")
	}
	// An image says for itself how it is run.
	source := snapshot.Source{Sandbox: c.ID, Plan: c.Plan, Image: c.Image, Parent: c.From}
	source.Plan.User, source.Plan.WorkDir, source.Plan.Env, source.Plan.Verifier = "", "", nil, nil
	if req.Name == "" && !req.Changes {
		req.Name = plan.StepPrefix + digestOf(source)
		if img, err := s.findImage(ctx, req.Name); !errors.Is(err, snapshot.ErrNotFound) {
			return img, err
		}
	}
	return s.commitImage(ctx, req, source, func(draft *snapshot.Draft) error {
		if !req.Changes && !req.Memory {
			return nil
		}
		return s.lifecycle.whileFrozen(ctx, func(ctx context.Context, m *instance) error {
			if req.Changes {
				return s.saveFiles(ctx, m, draft)
			}
			if vm, ok := m.Machine.(machine.Saver); ok {
				return s.saveMemory(ctx, vm, draft)
			}
			return nil
		})
	})
}

// digestOf covers the files and the configuration of a source's image.
func digestOf(source snapshot.Source) string {
	config, _ := json.Marshal(source.Image.Config) // nothing in it can fail
	return fmt.Sprintf("%.16x", sha256.Sum256(append(config, source.ImageID()...)))
}

func (s *snapshotter) copyImage(ctx context.Context, req control.SaveImageRequest) (control.Image, error) {
	from, err := s.openImage(ctx, req.From)
	if err != nil {
		return control.Image{}, err
	}
	defer from.Close()
	source := from.Source
	source.Plan.Storage.Quota, source.Plan.Egress.Operator = s.config.Plan.Storage.Quota, s.config.Plan.Egress.Operator
	if !from.HasMemory() {
		source.Image = *from.Disk
	}
	return s.commitImage(ctx, req, source, func(draft *snapshot.Draft) error { return draft.AddMemoryOf(from) })
}

// commitImage saves the source's image, with whatever fill adds to it.
func (s *snapshotter) commitImage(ctx context.Context, req control.SaveImageRequest, source snapshot.Source, fill func(*snapshot.Draft) error) (control.Image, error) {
	if err := checkImageName(req.Name); err != nil {
		return control.Image{}, err
	}
	if req.Config != nil {
		source.Image.Config = *req.Config
	}
	draft, err := s.config.Host.Snapshots().Begin(ctx, s.config.SnapshotRef(req.Name), source)
	if err != nil {
		return control.Image{}, err
	}
	defer draft.Close()
	draft.Disk = new(draft.Image)
	if err := fill(draft); err != nil {
		return control.Image{}, err
	}
	if err := draft.Commit(ctx); err != nil {
		return control.Image{}, err
	}
	s.lifecycle.logState(fmt.Sprintf("saved snapshot %s (%s)", draft.Name, draft.Digest))
	return draft.AsImage(), nil
}
