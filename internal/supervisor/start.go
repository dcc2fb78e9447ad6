package supervisor

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/audit"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/supervisor/network"
	"github.com/paddock-sandbox/paddock/internal/sys/heap"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan/briefing"
	"github.com/paddock-sandbox/paddock/vault"
)

// start completes what was prepared, and starts the command. What serves the workload runs until
// serving ends.
func (s *supervisor) start(serving context.Context) error {
	ctx, cancel := withBootTimeout(s.state.untilOutcome)
	defer cancel()
	c, p := &s.config, s.prepared
	if err := p.handOver(ctx, s.dir); err != nil {
		return err
	}

	argv, err := commandLine(c.Plan, c.Image.Config)
	if err != nil {
		return err
	}
	if err := s.orders.inherit(); err != nil {
		return err
	}
	volumes, err := s.openStores(ctx)
	if err != nil {
		return err
	}
	if err := s.cgroups.followCPUs(c.SharedCPUs, s.state, s.notices.add); err != nil {
		return err
	}
	s.keeper.rootID = p.ids.Machine
	s.startAudit()

	var (
		factory   *machine.Factory
		preparing errgroup.Group
	)
	preparing.Go(func() (err error) {
		factory, err = machine.NewFactory(ctx, s.machineConfig(volumes))
		return err
	})
	egressErr := s.startEgress(ctx, serving)
	factoryErr := preparing.Wait()
	if err := cmp.Or(egressErr, factoryErr); err != nil {
		return err
	}
	ports, err := p.network.NewPorts(s.portsConfig(serving, p.hostProc.FS()))
	if err != nil {
		return err
	}

	defer heap.TrimSoon()
	err = s.lifecycle.start(ctx, s.keeper.discardBefore(factory.Start), newBootCache(s.config, factory.Shape, s.lifecycle.logState), &agentDriver{
		config: c.Config, argv: argv, serving: serving, state: s.state, stdio: s.stdio,
		lifecycle: s.lifecycle, notices: s.notices, ports: ports,
		egress: s.egress, auditor: s.auditor, transfer: s.transfer, keeper: s.keeper, verifier: s.verifier, snapshots: s.snapshots,
	})
	if err != nil {
		return err
	}
	if c.Move != nil {
		s.mover.arrive()
	}
	left := c.PlanLeft().Limits
	go watchClock(s.lifecycle, left)
	go watchCPUTime(s.state, s.cgroups, s.lifecycle.cpuAtStart, left.CPUTime)
	go idleWatcher{s.lifecycle, s.cgroups.workload.Stats, s.egress.HasConnections}.watch(c.Plan.Idle, c.Plan.Limits.MaxCPUs())
	if c.Lifetime == sandbox.Detached {
		go watchThrottling(s.state, s.cgroups, c.Plan.Limits, s.notices.add)
	}
	go sampleUsage(s.state, s.log, s.usage)
	return nil
}

// openStores takes the snapshot or kept disk that the sandbox starts from, and its named volumes,
// whose files it returns.
func (s *supervisor) openStores(ctx context.Context) (volumes []string, err error) {
	c := &s.config
	if c.From != nil {
		s.origin, err = c.Host.Snapshots().Use(ctx, *c.From)
		if err != nil {
			return nil, err
		}
	}
	if c.Kept != nil {
		s.kept, err = c.Host.KeptDisks().Open(c.Plan.Storage.Namespace, c.Plan.Storage.KeptDisk)
		if err != nil {
			return nil, err
		}
	}
	for _, wanted := range c.Plan.Storage.NamedVolumes {
		v, err := c.Host.Volumes().Acquire(ctx, c.Plan, wanted, c.ID, machine.FormatVolume)
		if err != nil {
			return nil, err
		}
		s.cleanUps = append(s.cleanUps, v.Close)
		volumes = append(volumes, v.Disk)
	}
	return volumes, nil
}

func (s *supervisor) startAudit() {
	if s.config.Plan.Audit.StopOnOverflow {
		go watchOverflow(s.state, s.log)
	} else if !s.config.Plan.Limits.HasTimeout() {
		go announceAuditLoss(s.state, s.log, s.notices.add)
	}
	s.auditor = audit.New(audit.Config{
		Plan: s.config.Plan, Log: s.log.Add, Workload: s.cgroups.workload, RootID: s.prepared.ids.Machine, Probes: s.prepared.probes,
		Halted: s.lifecycle.halted.Load, Failed: s.endAsLost,
		OnAuditStalled: func(message string) {
			s.state.end(atLimit("audit", record.Killed, exitKilled, message))
			s.killNow()
		},
	})
}

func (s *supervisor) machineConfig(volumes []string) machine.Config {
	return machine.Config{
		Host: s.config.Host, Plan: s.config.Plan, Layers: s.config.Image.Layers, Volumes: volumes, Mounts: s.config.Image.Mounts, Kept: s.kept,
		Dir: string(s.dir), Network: s.prepared.network, ID: s.prepared.ids.Machine, Group: s.cgroups.machine, Workload: s.cgroups.workload,
		Prepared: s.prepared.machine, BeforeVMM: s.tripwire.ExpectVMM, WhileHalted: s.lifecycle.whileHalted,
		// The gateway starts beside the first machine, and has to be ready here.
		Launched: func(hasVMM bool) error {
			if _, err := s.egress.EnsureServing(); err != nil {
				// Deciding now keeps the boot cache from taking this for its own fault, and trying again.
				s.state.end(endingOf(err, record.StartFailed))
				return err
			}
			return s.tripwire.Arm(hasVMM)
		},
	}
}

func (s *supervisor) startEgress(ctx, serving context.Context) error {
	return s.egress.Start(ctx, serving, s.prepared.egress, egress.ServiceConfig{
		Manifest: s.config, Dir: string(s.dir), Gateway: s.cgroups.gateway, Sandbox: s.cgroups.Group,
		LogEvent: s.log.Add, Notify: s.notices.add, ShowDenials: s.showDenials, Active: s.lifecycle.activity.touch,
		Trip: s.tripwire.Trip, Failed: s.endAsLost,
		VaultDown: func(err error) {
			s.notices.add(printable.String(fmt.Sprintf("waiting up to %s for Vault: %v", vault.StartTimeout, err)))
			s.state.setReady() // the starter reads notices, and Nomad can stop the task, only after this
		},
		GatewayExited: func(reason string) error {
			e := s.lifecycle.componentExited("gateway", reason)
			s.state.end(e)
			return e
		},
	})
}

func (s *supervisor) portsConfig(serving context.Context, hostProc fs.FS) network.PortsConfig {
	return network.PortsConfig{
		Config: s.config.Config, Outside: s.egress.Outside(), HostProc: hostProc, Notify: s.notices.add, LogEvent: s.log.Add,
		IsRunning: s.lifecycle.isRunning,
		// A connection resumes the sandbox. If that fails, the connection is closed.
		WhileRunning: func(relay func()) {
			_ = s.lifecycle.withRunningMachine(withCause(serving, "a connection to a published port"), func(*instance) error {
				relay()
				return nil
			})
		},
	}
}

// showDenials writes the workload's list of denials. The list is only a convenience, so a
// guest that is paused or slow to take it does without.
func (s *supervisor) showDenials(list string) {
	ctx, cancel := context.WithTimeout(s.state.untilOutcome, time.Second)
	defer cancel()
	if err := s.state.awaitStart(ctx); err != nil {
		return
	}
	_, _ = agent.WriteFile.Call(ctx, s.lifecycle.launcher.current().Agent(), agent.File{Path: briefing.DeniedPath, Content: []byte(list)})
}
