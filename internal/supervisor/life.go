package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A site is what a sandbox's machines have in common, one after another. It belongs to
// whoever has the turn.
type site struct {
	// services lasts until the last machine has finished.
	services       context.Context
	blueprint      *machine.Blueprint
	authorities    func() ([]byte, error)
	startAudit     func(context.Context) error
	stdin          *input
	stdout, stderr *os.File

	disarm   func() // the tripwire
	vmmArmed bool
}

func newSite(services context.Context, startAudit func(context.Context) error) site {
	return site{
		services: services, startAudit: startAudit, disarm: func() {},
		stdin:  newInput(os.NewFile(sandbox.StdinFD, "standard input")),
		stdout: os.NewFile(sandbox.StdoutFD, "standard output"),
		stderr: os.NewFile(sandbox.StderrFD, "standard error"),
	}
}

// A life is one machine, from its start until the sandbox is reset or ends.
type life struct {
	machine *machine.Machine
	agent   *wire.Client
	// ran is set once the command has started.
	ran bool
	// earlierHits are those of the workload's cgroup on the host when the life began.
	earlierHits cgroup.Hits
	// draining is the goroutines that end when the guest has sent its last.
	draining sync.WaitGroup
	// halted is set while the VM is being saved or restored. Its VMM computes then, and
	// its guest cannot be heard.
	halted atomic.Bool
	// retired is set when the end of this machine is no longer the end of the sandbox.
	retired atomic.Bool
}

// live starts a machine, and the command in it.
func (s *supervisor) live(ctx context.Context) error {
	if err := s.startMachine(ctx); err != nil {
		return err
	}
	l := s.life
	go func() {
		if e := s.machineDeath(l); !l.retired.Load() {
			s.end(e)
		}
	}()
	for _, step := range []func(context.Context) error{
		s.checkVerifier,
		s.prepareGuest,
		s.startAudit,
		s.releaseClone,
		func(ctx context.Context) error { return s.prepareWorkspace(ctx, s.agent) },
		s.writeFiles,
		s.rehearse,
		s.awaitClaim,
		s.run,
	} {
		if err := step(ctx); err != nil {
			return s.blame(l, err)
		}
	}
	return nil
}

// startMachine returns when a machine's agent is ready for its task.
func (s *supervisor) startMachine(ctx context.Context) error {
	if s.Restore != "" {
		return s.startClone(ctx)
	}
	if !s.isVM() {
		return s.boot(ctx)
	}
	return s.startVM(ctx)
}

// boot starts a machine from nothing.
func (s *supervisor) boot(ctx context.Context) error {
	level, memory := s.Plan.Audit.Level, s.Plan.Limits.Memory
	req := agent.PrepareRequest{
		// /dev/shm must fill up before memory does, of which a small guest's kernel takes half.
		SharedMemory: int64(memory-s.Plan.Isolation.MemoryOverhead(memory)) / 4, Privileged: s.Plan.Privileged,
		Layers: len(s.Image.Layers), Audit: level != plan.AuditOff, FullAudit: level == plan.AuditFull,
	}
	var meanwhile sync.WaitGroup
	if req.Audit && s.isVM() {
		// If the kernel is one that we could not unpack, the guest looks for itself.
		meanwhile.Go(func() { req.AuditTypes, _ = ebpf.AuditTypes(s.blueprint.Kernel) })
	}
	if err := s.launch(ctx, ""); err != nil {
		return err
	}
	meanwhile.Wait()
	_, err := agent.Prepare.Call(ctx, s.agent, req)
	return s.blame(s.life, err)
}

// launch starts a machine, from the directory saved unless that is empty, and waits
// until its agent answers. Any earlier machine has been closed.
func (s *supervisor) launch(ctx context.Context, saved string) error {
	if err := s.expectVMM(); err != nil {
		return err
	}
	m, err := s.blueprint.Start(ctx, saved)
	if err != nil {
		return err
	}
	s.life = &life{machine: m, agent: wire.NewClient(m.Agent), earlierHits: hits(s.groups.workload)}
	s.activity.agent.Store(s.agent)
	s.result.Machine = m.Description
	_, err = agent.Hello.Call(ctx, s.agent, wire.None{})
	return s.blame(s.life, err)
}

// run starts the task's command and, the first time, all that watches it.
func (s *supervisor) run(ctx context.Context) error {
	argv, err := s.argv()
	if err != nil {
		return err
	}
	// Booting is not the workload's doing, and would take minutes on a small share.
	if err := s.limitCPU(); err != nil {
		return err
	}
	before, err := s.groups.sandbox.Stats()
	if err != nil {
		return err
	}
	if !s.hasStarted() {
		s.log.Add(record.Event{Type: record.TypeStart, Source: record.Host, Reason: s.machine.Description})
	}
	asked := time.Now().UTC()
	stream, err := spawn(ctx, s.agent, agent.RunRequest{Argv: argv, Main: true, Keep: s.SaveAs != nil})
	if err != nil {
		if !s.hasStarted() && !s.refused(err) {
			s.result.StartedAt = asked // it may have
		}
		return err
	}
	l := s.life
	l.ran = true
	s.activity.touch()
	if !s.hasStarted() {
		s.result.StartedAt = time.Now().UTC()
		close(s.started)

		go s.watchClock()
		go s.watchCPUTime(before.CPU)
		go s.watchIdleness()
		go s.sampleUsage()
	}
	l.draining.Go(func() {
		if e := s.attendCommand(l, stream); !l.retired.Load() {
			s.end(e)
		}
	})
	return nil
}

// refused reports whether an error of spawn is the agent's word that it started nothing,
// and not the end of the sandbox, or of the line to it, before the answer came.
func (s *supervisor) refused(err error) bool {
	_, failed := errors.AsType[*ending](err)
	_, answered := errors.AsType[wire.RemoteError](err)
	return answered || failed && !errors.Is(err, context.Cause(s.running))
}

func (s *supervisor) limitCPU() error {
	if err := s.groups.sandbox.LimitCPU(s.Plan.Limits.CPUs); err != nil {
		return fmt.Errorf("limit CPU: %w", err)
	}
	return nil
}

// attendCommand relays the main command's streams, and returns what its end means.
func (s *supervisor) attendCommand(l *life, stream *wire.Stream) *ending {
	ctx, cancel := context.WithCancel(s.services)
	defer cancel()
	exit, err := process.Attach(ctx, stream, process.IO{Stdin: s.stdin.until(ctx), Stdout: s.output.to(s.stdout), Stderr: s.output.to(s.stderr)})
	if err != nil {
		if e, ok := errors.AsType[*ending](s.blame(l, err)); ok {
			return e
		}
		return lost("the %s ended before the command did: %v", s.machineName(), err)
	}
	if s.SaveAs != nil && exit.Code == 0 && s.running.Err() == nil {
		if _, err := s.snapshot(s.running, *s.SaveAs); err != nil {
			return lost("the command succeeded, but its snapshot was not saved: %v", fromGuest(err))
		}
	}
	return &ending{outcome: record.Exited, exit: exit}
}
