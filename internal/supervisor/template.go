package supervisor

import (
	"context"
	"errors"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxTemplateMemory keeps a first start short, since saving reads all of a VM's memory.
	maxTemplateMemory = 4 * plan.GiB
	// templateTimeout is how long a template has to answer, or to be saved.
	templateTimeout = bootTimeout / 2
)

// startVM starts a VM that has not yet been told of its task. Every such VM of one shape
// is alike, so the first is saved as a template, and the others are restored from that.
// No workload has run in a template, and so all namespaces share them.
func (s *supervisor) startVM(ctx context.Context) error {
	if s.Host.AlwaysBoot || len(s.Disks) > 0 || s.Plan.Limits.Memory > maxTemplateMemory {
		return s.boot(ctx)
	}
	store := s.Host.Snapshots()
	ref := snapshot.Ref{Namespace: snapshot.Node, Name: string(snapshot.Boot) + s.blueprint.Shape.Key()[:32]}

	if template, err := store.Open(ctx, ref); err == nil {
		err = s.restoreTemplate(ctx, template.MachineDir())
		template.Close() // the VMM keeps what it has mapped
		if err == nil || ctx.Err() != nil {
			return err
		}
		s.recordState(fmt.Sprintf("booting, because the node's template could not be restored: %v", fromGuest(err)))
		s.discardMachine()
		_ = store.Remove(ctx, ref) // or another has
	} else if !errors.Is(err, snapshot.ErrNotFound) {
		_ = store.Remove(ctx, ref) // a power cut can leave it with a name and an empty manifest
	}

	// After a reset the gateway may still be sending this task's packets, which would stay
	// in the guest's memory.
	if s.hasStarted() {
		return s.boot(ctx)
	}
	// Those who start while the template is being made boot, and do not wait for it.
	end, err := store.TryLock(ctx, ref)
	if err != nil {
		return s.boot(ctx)
	}
	defer end()
	if err := s.boot(ctx); err != nil {
		return err
	}
	if s.saveTemplate(ctx, store, ref) == nil {
		return nil
	}
	// A full disk is no reason not to start, even if trying has cost the VM.
	if _, err := agent.Hello.Call(ctx, s.agent, wire.None{}); err == nil || ctx.Err() != nil {
		return err
	}
	s.discardMachine()
	return s.boot(ctx)
}

func (s *supervisor) restoreTemplate(ctx context.Context, dir string) error {
	ctx, cancel := context.WithTimeout(ctx, templateTimeout)
	defer cancel()
	if err := s.launch(ctx, dir); err != nil {
		return err
	}
	s.result.Machine += ", restored from a template"
	return nil
}

func (s *supervisor) saveTemplate(ctx context.Context, store *snapshot.Store, ref snapshot.Ref) error {
	ctx, cancel := context.WithTimeout(ctx, templateTimeout)
	defer cancel()
	draft, err := store.Begin(ctx, ref, snapshot.Source{Sandbox: s.ID})
	if err != nil {
		return err
	}
	defer draft.Close()
	if err := s.machine.Save(ctx, draft.MachineDir()); err != nil {
		return err
	}
	draft.Shape = s.blueprint.Shape.Key()
	return draft.Commit(ctx)
}

// discardMachine makes way for another machine, before any workload has run in this one.
func (s *supervisor) discardMachine() {
	if s.life != nil {
		s.retired.Store(true)
		s.machine.Close()
	}
}
