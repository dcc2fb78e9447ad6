package machine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/link"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

// haltTimeout is how long a guest and its VMM may take to stand still, or to go on.
const haltTimeout = time.Minute

// A vm is a [Saver]. One VMM after another may run it.
type vm struct {
	*base
	factory *vmFactory
	vmm     vmm
	link    *link.Host
}

var _ Saver = (*vm)(nil)

func (*vm) Name() string { return "VM" }

func (m *vm) Prepare(ctx context.Context) error {
	req := m.factory.prepareRequest()
	req.AuditTypes = m.factory.auditTypes()
	_, err := agent.Prepare.Call(ctx, m.agent, req)
	return err
}

func (m *vm) Refresh(ctx context.Context) error {
	req := agent.RefreshRequest{Now: time.Now()}
	_, _ = rand.Read(req.Entropy[:]) // cannot fail
	_, err := agent.Refresh.Call(ctx, m.agent, req)
	return err
}

// Pause stops the VM's processors through its VMM. It then freezes the VMM too, so that
// one that the guest has subverted stops as well. That freeze is not waited for, because
// on some kernels a KVM thread never freezes. If it fails, the machine has exited.
func (m *vm) Pause(ctx context.Context) error {
	return m.factory.WhileHalted(func() error {
		ctx, cancel := context.WithTimeout(ctx, haltTimeout)
		defer cancel()
		if err := m.vmm.stop(ctx); err != nil {
			return m.fail(fmt.Errorf("pause the VM: %w", err))
		}
		if err := m.factory.Group.StartFreeze(); err != nil {
			return m.fail(fmt.Errorf("pause the VM: %w", err))
		}
		return nil
	})
}

func (m *vm) Resume(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, haltTimeout)
	defer cancel()
	if err := m.factory.Group.Thaw(); err != nil {
		return m.fail(fmt.Errorf("resume the VM: %w", err))
	}
	if err := m.vmm.resume(ctx); err != nil {
		return m.fail(fmt.Errorf("resume the VM: %w", err))
	}
	return nil
}

func (m *vm) Freeze(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, FreezeTimeout)
	defer cancel()
	_, err := agent.Freeze.Call(ctx, m.agent, true)
	return err
}

func (m *vm) Thaw(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, FreezeTimeout)
	defer cancel()
	if err := m.Refresh(ctx); err != nil {
		return err
	}
	_, err := agent.Freeze.Call(ctx, m.agent, false)
	return err
}

// ReplacedDirs returns nothing, because the agent of a VM can find them itself.
func (*vm) ReplacedDirs(context.Context) ([]string, error) { return nil, nil }

func (m *vm) Save(ctx context.Context, dir string) error {
	return m.factory.WhileHalted(func() error {
		if err := m.halt(ctx); err != nil {
			return err
		}
		saveErr := m.saveHalted(ctx, dir)
		unhaltErr := m.unhalt(ctx)
		return errors.Join(saveErr, unhaltErr)
	})
}

func (m *vm) saveHalted(ctx context.Context, dir string) error {
	if err := m.vmm.save(ctx, dir); err != nil {
		return err
	}
	if err := copySparse(ctx, filepath.Join(dir, sandbox.DiskFile), m.factory.diskPath(), int64(m.factory.diskSize())); err != nil {
		return err
	}
	return atomicfile.WriteJSON(filepath.Join(dir, shapeFile), savedShape{m.factory.format, m.factory.shape})
}

func (m *vm) Suspend(ctx context.Context) error {
	return m.factory.WhileHalted(func() error {
		dir := m.suspendedDir()
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
		if err := m.halt(ctx); err != nil {
			return err
		}
		err := m.vmm.save(ctx, dir)
		if err == nil {
			err = evict(filepath.Join(dir, memoryFile))
		}
		if err != nil {
			removeErr := os.RemoveAll(dir)
			unhaltErr := m.unhalt(ctx)
			return errors.Join(err, removeErr, unhaltErr)
		}
		m.setProcess(nil)
		m.vmm.process().Kill()
		<-m.vmm.process().Done()
		return nil
	})
}

func (m *vm) Restore(ctx context.Context) error {
	return m.factory.WhileHalted(func() error {
		running, conn, err := m.factory.launch(ctx, m.suspendedDir())
		if err != nil {
			return m.fail(fmt.Errorf("restore the VM from disk: %w", err))
		}
		m.vmm = running
		m.setProcess(running.process())
		if err := m.link.Resume(conn); err != nil {
			return m.fail(fmt.Errorf("restore the VM from disk: %w", err))
		}
		return os.RemoveAll(m.suspendedDir()) // the VMM keeps what it has mapped
	})
}

func (m *vm) Close() {
	m.base.Close()
	unmount(filepath.Join(m.factory.Dir, exchangeName))
	_ = os.RemoveAll(m.suspendedDir()) // the sandbox's clean-up tries too
}

func (m *vm) suspendedDir() string { return filepath.Join(m.factory.Dir, sandbox.SuspendedDir) }

// halt stops the VM at a point from which another VMM can take it on.
func (m *vm) halt(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, haltTimeout)
	defer cancel()
	if err := m.link.Park(ctx); err != nil {
		return m.fail(fmt.Errorf("stop the VM: %w", err))
	}
	if err := m.vmm.stop(ctx); err != nil {
		return m.fail(fmt.Errorf("stop the VM: %w", err))
	}
	return nil
}

// unhalt undoes halt, even if the caller has given up.
func (m *vm) unhalt(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), haltTimeout)
	defer cancel()
	if err := m.vmm.resume(ctx); err != nil {
		return m.fail(fmt.Errorf("let the VM go on: %w", err))
	}
	if err := m.link.Resume(nil); err != nil {
		return m.fail(fmt.Errorf("let the VM go on: %w", err))
	}
	return nil
}

// evict writes a file out, and drops it from the host's memory.
func evict(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := f.Sync(); err != nil {
		return err
	}
	return unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
}
