package machine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/link"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
)

// haltTimeout is how long a guest and its VMM may take to stand still, or to go on.
const haltTimeout = time.Minute

// A Machine is a VM or a namespace sandbox. A VM may be run by one VMM after another.
// Pause, Resume, Save, Suspend and Wake are for VMs, and are called one at a time.
type Machine struct {
	// Agent is the channel to the guest agent, which may still be booting.
	Agent io.ReadWriteCloser
	// Description names the isolation and what it runs on.
	Description string

	vm   *vm
	vmm  vmm
	link *link.Host

	mu      sync.Mutex
	process *jail.Process // nil while the VM is suspended
	ended   bool
	epitaph string
	done    chan struct{}
}

func newMachine(p *jail.Process, agent io.ReadWriteCloser, description string) *Machine {
	m := &Machine{Agent: agent, Description: description, done: make(chan struct{})}
	m.runOn(p)
	return m
}

// runOn makes the end of p the end of the machine, until runOn is called again.
func (m *Machine) runOn(p *jail.Process) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.process = p; p == nil {
		return
	}
	go func() {
		epitaph := p.ExitReason()
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.process == p {
			m.end(epitaph)
		}
	}()
}

// end is called with mu held.
func (m *Machine) end(epitaph string) {
	if !m.ended {
		m.ended, m.epitaph = true, m.epitaph+epitaph
		close(m.done)
	}
}

// PID returns the number of a namespace sandbox's agent in our pid namespace.
func (m *Machine) PID() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.process.PID()
}

// Done is closed when the machine has ended.
func (m *Machine) Done() <-chan struct{} { return m.done }

// Epitaph waits for the machine to end, and says how it did. The text may be hostile.
func (m *Machine) Epitaph() string {
	<-m.done
	return m.epitaph
}

// Close kills the machine, and waits until it has gone.
func (m *Machine) Close() {
	_ = m.fail(errors.New("it was stopped"))
	<-m.done
	if m.vm != nil {
		unmount(filepath.Join(m.vm.Dir, hatchName))
		_ = os.RemoveAll(m.suspended()) // so does whoever releases the sandbox
	}
}

// fail kills a machine that is in no state to go on, and returns the cause.
func (m *Machine) fail(cause error) error {
	_ = m.Agent.Close()
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.process == nil:
		m.end(cause.Error())
	case !m.ended:
		m.epitaph = cause.Error() + "; "
		m.process.Kill()
	}
	return cause
}

// Pause stops the VM's processors through its VMM. It then freezes the VMM too, so that
// one that the guest has subverted stops as well. If it fails, the machine has ended.
func (m *Machine) Pause(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, haltTimeout)
	defer cancel()
	err := m.vmm.stop(ctx)
	if err == nil {
		err = m.vm.Group.StartFreeze()
	}
	if err != nil {
		return m.fail(fmt.Errorf("pause the VM: %w", err))
	}
	return nil
}

// Resume undoes Pause. The guest's clock may have stopped meanwhile. If it fails, the
// machine has ended.
func (m *Machine) Resume(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, haltTimeout)
	defer cancel()
	err := m.vm.Group.Thaw()
	if err == nil {
		err = m.vmm.proceed(ctx)
	}
	if err != nil {
		return m.fail(fmt.Errorf("resume the VM: %w", err))
	}
	return nil
}

// Save writes the VM in an empty directory, for [Blueprint.Start] to make clones of, and
// lets it go on. The guest's clock may have stopped meanwhile.
func (m *Machine) Save(ctx context.Context, dir string) error {
	if err := m.halt(ctx); err != nil {
		return err
	}
	err := m.vmm.save(ctx, dir)
	if err == nil {
		err = copySparse(ctx, filepath.Join(dir, sandbox.DiskFile), m.vm.diskPath(), int64(m.vm.diskSize()))
	}
	if err == nil {
		err = atomicfile.WriteJSON(filepath.Join(dir, shapeFile), savedShape{savedVersion, m.vm.shape})
	}
	return errors.Join(err, m.proceed(ctx))
}

// Suspend moves the VM to the sandbox's directory, and ends its VMM. Agent stays open.
// If there is no room, the VM goes on.
func (m *Machine) Suspend(ctx context.Context) error {
	dir := m.suspended()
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
		return errors.Join(err, os.RemoveAll(dir), m.proceed(ctx))
	}
	m.runOn(nil)
	m.vmm.process().Kill()
	<-m.vmm.process().Done()
	return nil
}

// Wake undoes Suspend. If it fails, the machine has ended.
func (m *Machine) Wake(ctx context.Context) error {
	running, conn, err := m.vm.launch(ctx, m.suspended())
	if err == nil {
		m.vmm = running
		m.runOn(running.process())
		err = m.link.Resume(conn)
	}
	if err != nil {
		return m.fail(fmt.Errorf("restore the VM from disk: %w", err))
	}
	return os.RemoveAll(m.suspended()) // the VMM keeps what it has mapped
}

func (m *Machine) suspended() string { return filepath.Join(m.vm.Dir, sandbox.SuspendedDir) }

// halt stops the VM at a point from which another VMM can take it on.
func (m *Machine) halt(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, haltTimeout)
	defer cancel()
	err := m.link.Park(ctx)
	if err == nil {
		err = m.vmm.stop(ctx)
	}
	if err != nil {
		return m.fail(fmt.Errorf("stop the VM: %w", err))
	}
	return nil
}

// proceed undoes halt, even if the caller has given up.
func (m *Machine) proceed(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), haltTimeout)
	defer cancel()
	err := m.vmm.proceed(ctx)
	if err == nil {
		err = m.link.Resume(nil)
	}
	if err != nil {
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
	return errors.Join(f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close())
}
