package supervisor

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxCachedMemory keeps a first start short, since saving reads all of a VM's memory.
	maxCachedMemory = 4 * plan.GiB
	// bootCacheTimeout is how long a cached guest has to answer, or to be saved.
	bootCacheTimeout = bootTimeout / 2
)

// A bootCache is the node's saved guest for one namespace's VMs of one shape. They are all
// alike until they are told of their task, so the first is saved and the others are restored
// from it. Namespaces share none, since its VMs have one kernel layout and common pages.
type bootCache struct {
	store     *snapshot.Store
	ref       snapshot.Ref
	shapeKey  string
	sandboxID string
	logState  func(string)
	// preparesTrust says that the saved guest's trust stores lack only a sandbox's own authority.
	preparesTrust bool
}

// newBootCache returns nil for a sandbox whose machines must boot.
func newBootCache(config sandbox.Manifest, shape machine.Shape, logState func(string)) *bootCache {
	hasVolumes := len(config.Plan.Storage.NamedVolumes) > 0
	if shape == nil || config.Kept != nil || config.Host.AlwaysBoot || hasVolumes || config.Plan.Limits.Memory > maxCachedMemory {
		return nil
	}
	key, preparesTrust := shape.Key(), changesTrustStores(config.Config)
	var roots [sha256.Size]byte // of those that the guest has been given, if any
	if preparesTrust {
		roots = sha256.Sum256(pemcert.System())
	}
	name := sha256.Sum256(fmt.Appendf(nil, "%s %x %s", key, roots, config.Plan.Storage.Namespace))
	return &bootCache{
		store: config.Host.Snapshots(), shapeKey: key, sandboxID: config.ID, logState: logState, preparesTrust: preparesTrust,
		ref: snapshot.Ref{Namespace: snapshot.Node, Name: fmt.Sprintf("%s%x", snapshot.Boot, name[:16])},
	}
}

// start has l restore the cached guest, or else boot one.
func (c *bootCache) start(ctx context.Context, l *machineLauncher) error {
	cached, err := c.store.Open(ctx, c.ref)
	switch {
	case err == nil:
		err := c.restore(ctx, l, cached)
		if err == nil || ctx.Err() != nil {
			return err
		}
		c.logState(fmt.Sprintf("booting, because the node's template could not be restored: %v", sanitize(err)))
		l.discard()
		_ = c.store.Remove(ctx, c.ref) // another sandbox may have removed it
	case !errors.Is(err, snapshot.ErrNotFound):
		_ = c.store.Remove(ctx, c.ref) // a power cut can leave it with a name and an empty manifest
	}

	// After a reset the gateway may still be sending this task's packets, which would stay
	// in a saved guest's memory.
	if l.state.hasStarted() {
		return l.boot(ctx)
	}
	return c.bootAndSave(ctx, l)
}

func (c *bootCache) restore(ctx context.Context, l *machineLauncher, cached *snapshot.Snapshot) error {
	defer cached.Close() // the VMM keeps what it has mapped
	ctx, cancel := context.WithTimeout(ctx, bootCacheTimeout)
	defer cancel()
	if err := l.launch(ctx, cached.MachineDir()); err != nil {
		return err
	}
	l.description += ", restored from a template"
	return nil
}

func (c *bootCache) bootAndSave(ctx context.Context, l *machineLauncher) error {
	unlock, err := c.store.TryLock(ctx, c.ref)
	if err != nil {
		return l.boot(ctx) // another sandbox is saving one, and this one does not wait
	}
	defer unlock()
	if err := l.boot(ctx); err != nil {
		return err
	}
	m := l.current()
	if err := c.save(ctx, m.Machine.(machine.Saver)); err == nil {
		return nil
	}
	// A full disk is no reason not to start, even if the attempt to save has killed the VM.
	if err := m.Ping(ctx); err == nil || ctx.Err() != nil {
		return err
	}
	l.discard()
	return l.boot(ctx)
}

func (c *bootCache) save(ctx context.Context, vm machine.Saver) error {
	ctx, cancel := context.WithTimeout(ctx, bootCacheTimeout)
	defer cancel()
	draft, err := c.store.Begin(ctx, c.ref, snapshot.Source{Sandbox: c.sandboxID})
	if err != nil {
		return err
	}
	defer draft.Close()
	if c.preparesTrust {
		_, stream, err := agent.PrepareTrust.Open(ctx, vm.Agent(), wire.None{})
		if err != nil {
			return err
		}
		if err := sendRoots(ctx, stream, pemcert.System()); err != nil {
			return err
		}
	}
	if err := vm.Save(ctx, draft.MachineDir()); err != nil {
		return err
	}
	draft.Shape = c.shapeKey
	return draft.Commit(ctx)
}
