package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/supervisor/transfer"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A snapshotter saves a sandbox in its node's store, and lets callers manage the snapshots
// of the sandbox's own namespace.
type snapshotter struct {
	config    sandbox.Manifest
	lifecycle *lifecycle
	lease     *lease
	egress    *egress.Service
	transfer  *transfer.Transfer
}

func (s *snapshotter) handle(mux wire.Mux) {
	s.handleImages(mux)
	control.Snapshot.Handle(mux, func(ctx context.Context, req control.SnapshotRequest) (control.SnapshotResponse, error) {
		if err := plan.CheckSnapshotName(req.Name); err != nil {
			return control.SnapshotResponse{}, wire.Invalid.Wrap(err)
		}
		resp, err := s.save(ctx, req)
		return resp, sanitize(err)
	})
	control.ListSnapshots.Handle(mux, func(context.Context, wire.None) ([]control.SnapshotSummary, error) {
		return s.config.Host.ListSnapshots(s.config.Plan.Storage.Namespace)
	})
	handleAction(mux, control.RemoveSnapshot, func(ctx context.Context, name string) error {
		return s.config.Host.Snapshots().Remove(ctx, s.config.SnapshotRef(name))
	})
}

func (s *snapshotter) save(ctx context.Context, req control.SnapshotRequest) (control.SnapshotResponse, error) {
	if s.config.SnapshotRef(req.Name).IsPaused() {
		return control.SnapshotResponse{}, wire.Invalid.Errorf("names that start with %q are for paused sandboxes; choose another", plan.PausedPrefix)
	}
	if plan.IsBuildResult(req.Name) {
		return control.SnapshotResponse{}, wire.Invalid.Errorf("names that start with %q or %q are for builds; choose another", plan.ImagePrefix, plan.StepPrefix)
	}
	if err := checkSavable(s.config.Plan, req); err != nil {
		return control.SnapshotResponse{}, err
	}
	if s.sharesInputs(req) {
		return control.SnapshotResponse{}, wire.Invalid.Errorf("the memory of a sandbox that got inputs with its original's files " +
			"cannot be saved under a name, since later tasks would have them too; save its disk only")
	}
	source, err := s.source(ctx, req)
	if err != nil {
		return control.SnapshotResponse{}, err
	}
	draft, err := s.config.Host.Snapshots().Begin(ctx, s.config.SnapshotRef(req.Name), source)
	if err != nil {
		return control.SnapshotResponse{}, err
	}
	defer draft.Close()

	hasMemory := false
	err = s.lifecycle.whileFrozen(ctx, func(ctx context.Context, m *instance) error {
		vm, canSave := m.Machine.(machine.Saver)
		if !canSave || req.DiskOnly {
			return s.saveFiles(ctx, m, draft)
		}
		hasMemory = true
		// Only a named snapshot may later be started from its files instead of its memory.
		if draft.Kind() == snapshot.Named {
			if err := s.saveFiles(ctx, m, draft); err != nil {
				return err
			}
		}
		return s.saveMemory(ctx, vm, draft)
	})
	if err != nil {
		return control.SnapshotResponse{}, err
	}
	if s.lifecycle.quarantine.isOn() { // which began during the save
		return control.SnapshotResponse{}, errQuarantined
	}
	if err := draft.Commit(ctx); err != nil {
		return control.SnapshotResponse{}, err
	}
	s.lifecycle.logState(fmt.Sprintf("saved snapshot %s (%s)", draft.Name, draft.Digest))
	return control.SnapshotResponse{Name: draft.Name, Digest: draft.Digest, HasMemory: hasMemory}, nil
}

// sharesInputs reports whether a snapshot would give other tasks a VM that has inputs in its
// image, from which they cannot be discarded.
func (s *snapshotter) sharesInputs(req control.SnapshotRequest) bool {
	if req.DiskOnly || s.config.Plan.Isolation == plan.Namespace || plan.ContinuesTask(req.Name) {
		return false
	}
	return slices.ContainsFunc(s.config.RestoredInputs, s.config.Image.HasPrivate)
}

// source describes the sandbox for a snapshot. Any but one that its own set-up command asked
// for may have an agent's work in it, and so remembers what the sandbox started from.
func (s *snapshotter) source(ctx context.Context, req control.SnapshotRequest) (snapshot.Source, error) {
	c, source := s.config, s.config.SnapshotSource()
	isSetup := c.SaveAs != nil && c.SaveAs.Name == req.Name && c.Plan.Verifier == nil
	if source.Pristine != nil || isSetup {
		return source, nil
	}
	if err := s.lifecycle.state.awaitStart(ctx); err != nil { // for the baseline
		return source, err
	}
	source.Pristine = new(s.transfer.Pristine())
	if c.Restore == "" || c.From == nil {
		return source, nil
	}
	parent, err := c.Host.Snapshots().Use(ctx, *c.From)
	if err != nil {
		return source, err
	}
	defer parent.Close() // the supervisor has a lease of its own
	source.Pristine.Disk = parent.Disk
	return source, nil
}

// savePause saves the files too, since the host may come back with a kernel or a VMM that
// cannot take the memory.
func (s *snapshotter) savePause(ctx context.Context, m *instance, withMemory bool) error {
	if storage := s.config.Plan.Storage; storage.Quota.Snapshots == 0 || storage.KeptDisk != "" {
		return errNoSnapshots
	}
	if err := s.freePausedName(ctx); err != nil {
		return err
	}
	return s.saveTask(ctx, m, s.config.PausedRef(), withMemory, func(*snapshot.Draft) error { return nil })
}

// saveTask saves the frozen sandbox for another to go on as the same task. Complete is called last.
func (s *snapshotter) saveTask(ctx context.Context, m *instance, ref snapshot.Ref, withMemory bool, complete func(*snapshot.Draft) error) error {
	source, err := s.source(ctx, control.SnapshotRequest{Name: ref.Name})
	if err != nil {
		return err
	}
	draft, err := s.config.Host.Snapshots().Begin(ctx, ref, source)
	if err != nil {
		return err
	}
	defer draft.Close()
	draft.Pause = &snapshot.Pause{Labels: s.lease.allLabels(), TimeLeft: time.Until(s.lifecycle.deadline())}
	if err := s.saveFiles(ctx, m, draft); err != nil {
		return err
	}
	if vm, ok := m.Machine.(machine.Saver); ok && withMemory && checkSavable(s.config.Plan, control.SnapshotRequest{}) == nil {
		if err := s.saveMemory(ctx, vm, draft); err != nil {
			return err
		}
	}
	if err := complete(draft); err != nil {
		return err
	}
	return draft.Commit(ctx)
}

// freePausedName removes a snapshot that has this sandbox's name, if the sandbox has gone on from
// it. Any other is the only copy of the work of an earlier sandbox with the same ID.
func (s *snapshotter) freePausedName(ctx context.Context) error {
	old, err := s.config.Host.Snapshots().Open(ctx, s.config.PausedRef())
	if errors.Is(err, snapshot.ErrNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	old.Close()
	isOrigin := s.config.From != nil && s.config.From.ID == old.ID
	if !isOrigin && old.CreatedAt.Before(s.config.CreatedAt) {
		return wire.Exists.Errorf("an earlier sandbox of the same name is saved as the snapshot %s: remove that first", old.Name)
	}
	return s.discardPause()
}

func (s *snapshotter) discardPause() error {
	if err := s.remove(s.config.PausedRef()); !errors.Is(err, snapshot.ErrNotFound) {
		return err
	}
	return nil
}

func (s *snapshotter) discardOrigin() error {
	from := s.config.From
	if from == nil || !s.config.SnapshotRef(from.Name).IsPaused() {
		return wire.Invalid.Errorf("the sandbox did not start from a saved one")
	}
	return s.remove(s.config.SnapshotRef(from.Name))
}

func (s *snapshotter) remove(ref snapshot.Ref) error {
	ctx, cancel := context.WithTimeout(context.Background(), cleanUpTimeout)
	defer cancel()
	return s.config.Host.Snapshots().Remove(ctx, ref)
}

// checkSavable refuses a snapshot that would have the memory of a VM with a named volume, or
// would lack the files of a kept disk.
func checkSavable(p plan.Plan, req control.SnapshotRequest) error {
	if p.Storage.KeptDisk != "" {
		return wire.Invalid.Errorf("a sandbox that reads a kept disk cannot be saved: copy its files out with `paddock cp`")
	}
	savesMemory := p.Isolation != plan.Namespace && !req.DiskOnly
	if savesMemory && len(p.Storage.NamedVolumes) > 0 {
		return wire.Invalid.Errorf("the memory of a sandbox with a named volume cannot be saved, since its clones would " +
			"all have that volume mounted; save its disk only")
	}
	return nil
}

// saveMemory is called while the workload is frozen, so that it starts frozen in each clone.
func (s *snapshotter) saveMemory(ctx context.Context, vm machine.Saver, draft *snapshot.Draft) error {
	draft.Shape = vm.Description()
	if err := s.egress.SaveGateway(ctx, draft.MachineDir()); err != nil {
		return fmt.Errorf("save the sandbox's certificate authority: %w", err)
	}
	return vm.Save(ctx, draft.MachineDir())
}

// saveFiles has the agent send what the frozen workload has written. Nothing here mounts
// the sandbox's disk.
func (s *snapshotter) saveFiles(ctx context.Context, m machine.Machine, draft *snapshot.Draft) error {
	replaced, err := m.ReplacedDirs(ctx)
	if err != nil {
		return err
	}
	req := agent.LayerRequest{Step: draft.Kind() == snapshot.Step}
	switch private := append(s.copiedPaths(), s.config.InputPaths()...); {
	case plan.ContinuesTask(draft.Name): // which keeps everything
		req.Locate = private
	case draft.Kind() == snapshot.Setup: // its task is sent the inputs again, and may be saved under a name
		req.Omit, req.Locate = s.config.InputPaths(), s.copiedPaths()
	default:
		req.Omit = private
	}
	resp, stream, err := agent.Layer.Open(ctx, m.Agent(), req)
	if err != nil {
		return err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()

	list := stream.Writer(wire.Stdin)
	if _, err := io.WriteString(list, strings.Join(replaced, "\x00")); err != nil {
		return err
	}
	if err := list.Close(); err != nil {
		return err
	}
	// An earlier release's agent locates nothing.
	return draft.AddDisk(ctx, stream.Reader(wire.Stdout), append(req.Locate, resp.Located...)...)
}

// copiedPaths lists the places in the guest that hold copies of this task's directories.
func (s *snapshotter) copiedPaths() (paths []string) {
	for _, c := range s.config.Copies {
		if c.To != "/" {
			paths = append(paths, c.To)
		}
	}
	for _, v := range s.config.Plan.HostVolumes {
		paths = append(paths, v.Destination)
	}
	return paths
}
