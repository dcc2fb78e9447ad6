package supervisor

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"os"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/audit"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/supervisor/network"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// A preparation is the first half of every start: all that can be made from an outline, with no
// task. A spare makes it ahead. Nothing here may read what can change before the task comes, such
// as the policy, the resolver's settings or trusted certificates.
type preparation struct {
	brief   sandbox.Brief
	cgroups cgroups
	cancel  context.CancelCauseFunc
	done    chan struct{}
	// removing counts the removal of a spare's directory.
	removing sync.WaitGroup

	// The rest may be read once done is closed. After an error, any part may be nil.
	err      error
	hostProc *os.Root
	ids      *jail.IDs
	probes   *audit.Probes
	network  *network.Network
	egress   *egress.Prepared
	machine  *machine.Prepared // nil unless the outline has one
}

// prepare begins a preparation, and calls failed if that fails or a process of it exits.
func prepare(brief sandbox.Brief, failed func()) (*preparation, error) {
	group, err := brief.Dir.Cgroup()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	p := &preparation{brief: brief, cgroups: newCgroups(group, brief.Plan), cancel: cancel, done: make(chan struct{})}
	go func() {
		defer failed()
		p.err = p.build(ctx)
		close(p.done)
		if p.err != nil {
			return
		}
		if brief.IsSpare() {
			warmUp()
		}
		var machineFailed <-chan struct{}
		if p.machine != nil {
			machineFailed = p.machine.Failed
		}
		select {
		case <-p.egress.Failed():
		case <-machineFailed:
		}
	}()
	return p, nil
}

func (p *preparation) build(ctx context.Context) (err error) {
	b := p.brief
	p.hostProc, err = os.OpenRoot("/proc") // before it is replaced
	if err != nil {
		return err
	}
	if err := isolateSelf(b.Attached); err != nil {
		return err
	}
	var networking errgroup.Group
	networking.Go(func() (err error) {
		p.network, err = network.New()
		return err
	})
	cgroupsErr := p.cgroups.create(b.Plan.Limits.Memory, b.CPUSet)
	networkErr := networking.Wait()
	if err := cmp.Or(cgroupsErr, networkErr); err != nil {
		return err
	}
	p.ids, err = jail.LeaseIDs()
	if err != nil {
		return err
	}
	p.probes = audit.Prepare(b.Plan, p.cgroups.workload)

	var starting errgroup.Group
	if b.HasMachine() {
		starting.Go(func() (err error) {
			p.machine, err = machine.Prepare(ctx, machine.Config{
				Host: b.Host, Plan: b.Plan, Layers: b.Image.Layers, Mounts: b.Image.Mounts,
				Dir: string(b.Dir), Network: p.network, ID: p.ids.Machine, Group: p.cgroups.machine, Workload: p.cgroups.workload,
			})
			return err
		})
	}
	p.egress, err = egress.Prepare(p.network, egress.PrepareConfig{
		Dir: string(b.Dir), Outside: b.Network, GatewayID: p.ids.Gateway, Gateway: p.cgroups.gateway, Machine: p.cgroups.machine,
	})
	machineErr := starting.Wait()
	return cmp.Or(err, machineErr)
}

// warmUp has Go build the tables that it builds on first use, for reading a manifest and sealing a record.
func warmUp() {
	_ = json.Unmarshal([]byte("{}"), new(sandbox.Manifest))
	_, _ = json.Marshal([]any{record.Result{}, record.Event{}})
	ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
}

// isolateSelf makes this process's namespaces usable, and separates it from its starter.
func isolateSelf(attached bool) error {
	if err := mount.Detach(); err != nil {
		return err
	}
	if err := mount.New("proc", "proc", "/proc", mount.DataOnly, ""); err != nil {
		return err
	}
	// Nomad's service is exempt from the OOM killer, and its children inherit that.
	if adjustment, _ := os.ReadFile("/proc/self/oom_score_adj"); strings.HasPrefix(string(adjustment), "-") {
		if err := os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0); err != nil {
			return err
		}
	}
	if attached {
		return nil
	}
	return cgroup.MoveToRoot()
}

// handOver waits for the preparation, which it interrupts if ctx ends. It leaves a spare with
// no directory but its sandbox's.
func (p *preparation) handOver(ctx context.Context, dir sandbox.Dir) error {
	stop := context.AfterFunc(ctx, func() { p.cancel(context.Cause(ctx)) })
	<-p.done
	stop()
	if !p.brief.IsSpare() {
		return p.err
	}
	var moveErr error
	if p.machine != nil {
		moveErr = p.machine.MoveDisk(string(dir))
	}
	p.removing.Go(func() { _ = p.brief.Dir.Remove() }) // or else a sweep does
	return errors.Join(p.err, moveErr)
}

// close frees what is left of the preparation once the sandbox's processes are dead.
func (p *preparation) close() {
	p.removing.Wait()
	if p.probes != nil {
		p.probes.Close()
	}
	if p.egress != nil {
		p.egress.Close()
	}
	if p.network != nil {
		_ = p.network.Close()
	}
	if p.ids != nil {
		_ = p.ids.Close()
	}
}

// discard undoes a preparation for which no task has come.
func (p *preparation) discard() error {
	p.cancel(nil)
	<-p.done
	ctx, cancel := context.WithTimeout(context.Background(), cleanUpTimeout)
	defer cancel()
	if err := p.cgroups.Remove(ctx); err != nil {
		return err
	}
	p.close()
	if p.brief.IsSpare() {
		return p.brief.Dir.Remove()
	}
	return nil // whoever waits for the sandbox finds it lost
}
