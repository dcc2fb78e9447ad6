package machine

import (
	"context"
	"fmt"
	"os"
)

// A Prepared is the first machine of a namespace sandbox, started before its task is known.
// Its disk is not reserved until then, so a spare takes no room from a task.
type Prepared struct {
	machine *namespaceMachine
	// Failed is closed if the machine is of no use. A [Factory] that is given it says why.
	Failed <-chan struct{}
}

// Prepare starts a namespace sandbox's machine, up to the end of [Machine.Prepare]. The config is
// made from a [sandbox.Outline], and has no volumes, kept disk or functions.
func Prepare(ctx context.Context, c Config) (*Prepared, error) {
	if _, err := Check(c.Plan.Isolation, c.Host); err != nil {
		return nil, fmt.Errorf("%s isolation cannot run here: %w", c.Plan.Isolation, err)
	}
	if err := createSparse(c.diskPath(), c.diskSize()); err != nil {
		return nil, err
	}
	if err := format(ctx, c.diskPath(), c.diskSize(), c.Host.KernelCacheDir()); err != nil {
		return nil, err
	}
	m, err := startNamespaces(c)
	if err != nil {
		return nil, err
	}
	p := &Prepared{machine: m, Failed: m.done}
	if err := m.Prepare(ctx); err != nil {
		failed := make(chan struct{})
		close(failed)
		p.Failed = failed
	}
	return p, nil
}

// MoveDisk moves the machine's disk to its sandbox's directory.
func (p *Prepared) MoveDisk(dir string) error {
	from := p.machine.config.diskPath()
	p.machine.config.Dir = dir
	return os.Rename(from, p.machine.config.diskPath())
}
