package supervisor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/keptdisk"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/supervisor/transfer"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

// flushTimeout is how long a guest that has finished gets to write its files to its disk.
const flushTimeout = 30 * time.Second

// A diskKeeper puts the disk of a task that has work to collect in the node's store, where it
// stays unless [sandbox.Dir.Finalize] finds that work whole. Its caller holds the machine lock.
type diskKeeper struct {
	config   sandbox.Manifest
	dir      sandbox.Dir
	transfer *transfer.Transfer
	rootID   int

	volatile machine.Volatile // the current machine, if it is
	disk     *keptdisk.Disk   // nil unless the current machine's disk is in the store
}

// keep is called once the guest has its files, and before the command starts.
func (k *diskKeeper) keep(ctx context.Context, guest *wire.Client) error {
	c := k.config
	_, hasWork := k.transfer.Contents()
	if !hasWork || c.Role != sandbox.Task || c.SaveAs != nil || c.Kept != nil {
		return nil
	}
	if err := k.makeDurable(); err != nil {
		return fmt.Errorf("keep the sandbox's disk: %w", err)
	}
	// Or else a crash could leave the baseline, and files that the task never touched, empty.
	if err := flush(ctx, guest); err != nil {
		return fmt.Errorf("write the task's files to its disk: %w", err)
	}
	return k.add()
}

// keepAsEvidence keeps the disk of a quarantined sandbox, whether or not it has work to collect.
func (k *diskKeeper) keepAsEvidence() error {
	if k.disk != nil || k.config.Kept != nil { // a recovery's disk is nothing without the one that it reads
		return nil
	}
	_ = k.makeDurable() // it fails if the machine has gone, and then the sync is enough
	return errors.Join(k.add(), atomicfile.Sync(k.path()))
}

func (k *diskKeeper) path() string { return filepath.Join(string(k.dir), sandbox.DiskFile) }

func (k *diskKeeper) makeDurable() error {
	if k.volatile == nil {
		return nil
	}
	return k.volatile.MakeDurable()
}

func (k *diskKeeper) add() (err error) {
	c := k.config
	contents, _ := k.transfer.Contents()
	contents.RootID = k.rootID
	// These may hold secrets, and a recovery has no use for them.
	c.Plan.Env, c.Plan.Entrypoint, c.Plan.Command, c.Plan.Verifier = nil, nil, nil, nil
	k.disk, err = c.Host.KeptDisks().Add(keptdisk.Manifest{
		Name: c.DiskName(), Sandbox: c.ID, RecordDir: c.RecordDir, Alloc: c.Labels[record.LabelAlloc], CreatedAt: c.CreatedAt,
		Plan: c.Plan, Image: c.Image, Contents: contents,
	}, k.path())
	if err != nil {
		return fmt.Errorf("keep the sandbox's disk: %w", err)
	}
	return nil
}

func flush(ctx context.Context, guest *wire.Client) error {
	_, err := agent.Sync.Call(ctx, guest, wire.None{})
	if errors.Is(err, wire.Unsupported) { // the agent in an old snapshot's memory
		return nil
	}
	return err
}

// discardBefore returns a starter that first lets go of the last machine's disk, whose
// work a reset gives up.
func (k *diskKeeper) discardBefore(start machineStarter) machineStarter {
	return func(ctx context.Context, savedDir string) (machine.Machine, error) {
		if k.disk != nil {
			if err := k.config.Host.KeptDisks().Discard(k.disk.Name); err != nil {
				return nil, fmt.Errorf("discard the sandbox's disk: %w", err)
			}
			k.disk.Close()
			k.disk = nil
		}
		m, err := start(ctx, savedDir)
		k.volatile, _ = m.(machine.Volatile)
		return m, err
	}
}

// finish has the guest write out what the workload never synced. Guest is nil if there is no
// machine to collect from.
func (k *diskKeeper) finish(guest *instance, result *record.Result) {
	switch {
	case k.disk == nil || result.StartedAt.IsZero():
	case guest == nil:
		result.Omit("the task's work", "there was no machine to collect it from")
	default:
		ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
		defer cancel()
		_ = flush(ctx, guest.Agent()) // if the guest is dead, the collection says so
	}
}
