package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// componentPids is how many threads the gateway, and the VMM or agent, may each have.
	componentPids = 1024
	// sharedCPUsInterval is how often the shared CPUs are read. They are polled because a
	// user has only 128 inotify instances by default, and a node can have more supervisors.
	sharedCPUsInterval = time.Second
)

// cgroups are a sandbox's cgroups. A socket is filtered by the programs of its creator's
// cgroup, so processes that may dial different things are kept apart.
type cgroups struct {
	cgroup.Group // holds the others, and the limits on CPU and memory
	gateway      cgroup.Group
	machine      cgroup.Group // the VMM, or the agent of a namespace sandbox
	workload     cgroup.Group // where the workload uses CPU time; for a VM, the same as machine

	children []childCgroup
}

type childCgroup struct {
	cgroup.Group
	pids   int
	memory plan.Size // zero for no limit of its own
}

func newCgroups(top cgroup.Group, p plan.Plan) cgroups {
	g := cgroups{Group: top, gateway: top.Child("gateway"), machine: top.Child("machine")}
	g.workload = g.machine
	g.children = []childCgroup{{Group: g.gateway, pids: componentPids}, {Group: g.machine, pids: componentPids}}
	if p.Isolation == plan.Namespace {
		g.workload = top.Child("workload")
		g.children = append(g.children, childCgroup{g.workload, p.Limits.Pids, p.Limits.Memory - p.Isolation.MemoryOverhead(p.Limits.Memory)})
	}
	return g
}

// create makes the cgroups, on the CPUs of cpuSet unless that is empty.
func (g cgroups) create(memory plan.Size, cpuSet string) error {
	if err := g.Create(); err != nil {
		return err
	}
	g.WeighIO()
	if cpuSet != "" {
		if err := g.Pin(cpuSet); err != nil {
			return fmt.Errorf("pin to CPUs %s: %w", cpuSet, err)
		}
	}
	if err := g.LimitMemory(int64(memory)); err != nil {
		return err
	}
	for _, child := range g.children {
		if err := child.create(); err != nil {
			return err
		}
	}
	return nil
}

func (c childCgroup) create() error {
	if err := c.Create(); err != nil {
		return err
	}
	if c.memory != 0 {
		if err := c.LimitMemory(int64(c.memory)); err != nil {
			return err
		}
	}
	return c.LimitPids(c.pids)
}

// LimitCPU caps the whole sandbox. A workload on the host's kernel gets the same cap on its own
// cgroup, which is where runtimes look for it.
func (g cgroups) LimitCPU(cores float64) error {
	if g.workload == g.machine {
		return g.Group.LimitCPU(cores)
	}
	// Version 1 refuses a parent a lower cap than its child has, and a child a higher one than its parent.
	if g.Group.LimitCPU(cores) == nil {
		return g.workload.LimitCPU(cores)
	}
	return errors.Join(g.workload.LimitCPU(cores), g.Group.LimitCPU(cores))
}

func (g cgroups) componentWasOOMKilled() bool {
	// A count that cannot be read is zero: it would only have explained an exit.
	machine, _ := g.machine.Hits()
	gateway, _ := g.gateway.Hits()
	return machine.OOMKills+gateway.OOMKills > 0
}

// followCPUs keeps the sandbox on the CPUs of the cgroup at path, until the outcome is
// decided. After the first time, it tells notify of each run of failures.
func (g cgroups) followCPUs(path string, state *stateMachine, notify func(string)) error {
	if path == "" {
		return nil
	}
	shared, err := cgroup.At(path)
	if err != nil {
		return err
	}
	pinned, err := g.pinLike(shared, "")
	if err != nil {
		return err
	}
	go func() {
		failing := false
		for state.sleep(sharedCPUsInterval) {
			var err error
			pinned, err = g.pinLike(shared, pinned)
			if err != nil && !failing && !state.hasOutcome() {
				notify("could not " + err.Error())
			}
			failing = err != nil
		}
	}()
	return nil
}

// pinLike gives the sandbox the CPUs of shared, unless it is pinned to them already. It
// returns the CPUs that the sandbox now has, or nothing after a failure.
func (g cgroups) pinLike(shared cgroup.Group, pinned string) (string, error) {
	cpus, err := shared.CPUs()
	// Nomad has no such group if it manages no cgroups, and an empty one until it first writes it.
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("read the shared CPUs: %w", err)
	}
	if cpus == "" || cpus == pinned {
		return pinned, nil
	}
	// Version 1 refuses a parent fewer CPUs than its children have, so only they are pinned.
	for _, child := range g.children {
		if err := child.Pin(cpus); err != nil {
			return "", fmt.Errorf("move to the shared CPUs %s: %w", cpus, err)
		}
	}
	return cpus, nil
}
