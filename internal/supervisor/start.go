package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/cgroup"
	"github.com/paddock-sandbox/paddock/internal/guest/api"
	"github.com/paddock-sandbox/paddock/internal/isolation"
	"github.com/paddock-sandbox/paddock/internal/jail"
	"github.com/paddock-sandbox/paddock/internal/mount"
	"github.com/paddock-sandbox/paddock/internal/network"
	"github.com/paddock-sandbox/paddock/internal/pemcert"
	"github.com/paddock-sandbox/paddock/internal/process"
	"github.com/paddock-sandbox/paddock/internal/record"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/syscalls"
	"github.com/paddock-sandbox/paddock/internal/wire"
	"github.com/paddock-sandbox/paddock/policy"
)

// start builds the sandbox and starts its command. What it starts in the background
// runs until services ends.
func (s *supervisor) start(services context.Context) error {
	ctx, cancel := context.WithTimeoutCause(s.running, bootTimeout, fmt.Errorf("the sandbox did not start within %s", bootTimeout))
	defer cancel()

	argv, err := s.argv()
	if err != nil {
		return err
	}
	if err := s.settleIn(); err != nil {
		return err
	}
	if err := s.createGroups(); err != nil {
		return err
	}
	ids, err := jail.LeaseIDs()
	if err != nil {
		return err
	}
	s.undo = append(s.undo, func() { _ = ids.Close() })
	startAudit := s.prepareAudit(ids.Machine)
	net, err := network.New()
	if err != nil {
		return err
	}
	s.undo = append(s.undo, func() { _ = net.Close() })

	authorities, err := s.startEgress(ctx, services, net, ids.Gateway)
	if err != nil {
		return err
	}
	s.machine, err = isolation.Start(ctx, s.Plan.Isolation, isolation.Config{
		Tools: s.Host.Tools(), Limits: s.Plan.Limits, Privileged: s.Plan.Privileged, Layers: s.Image.Layers, Dir: string(s.dir),
		Network: net, ID: ids.Machine, Group: s.groups.machine, Workload: s.groups.workload,
	})
	if err != nil {
		return err
	}
	s.result.Machine = s.machine.Description
	s.agent = wire.NewClient(s.machine.Agent)
	go func() { s.end(s.machineDeath()) }()

	err = s.prepareGuest(ctx, authorities)
	if err == nil {
		err = startAudit(ctx)
	}
	if err == nil {
		err = s.prepareWorkspace(ctx, s.agent)
	}
	if err == nil {
		err = s.run(ctx, services, argv)
	}
	if err != nil {
		return s.blame(err)
	}
	return nil
}

// settleIn makes this process's namespaces usable, and parts it from its starter.
func (s *supervisor) settleIn() error {
	if err := mount.Detach(); err != nil {
		return err
	}
	if err := mount.New("proc", "proc", "/proc", mount.Inert, ""); err != nil {
		return err
	}
	// Nomad's service is exempt from the OOM killer, and its children inherit that.
	if adjustment, _ := os.ReadFile("/proc/self/oom_score_adj"); strings.HasPrefix(string(adjustment), "-") {
		if err := os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0); err != nil {
			return err
		}
	}
	if s.Detach {
		return cgroup.Escape()
	}
	return nil
}

// argv combines the plan with the image as Docker does.
func (s *supervisor) argv() ([]string, error) {
	entrypoint, command := s.Image.Config.Entrypoint, s.Image.Config.Cmd
	if s.Plan.Entrypoint != nil {
		// The image's command is arguments for the image's entrypoint.
		entrypoint, command = s.Plan.Entrypoint, nil
	}
	if slices.Equal(entrypoint, []string{""}) {
		entrypoint = nil
	}
	if len(s.Plan.Command) > 0 {
		command = s.Plan.Command
	}
	argv := slices.Concat(entrypoint, command)
	if len(argv) == 0 {
		return nil, errors.New("no command was given, and the image has none of its own")
	}
	return argv, nil
}

func (s *supervisor) prepareGuest(ctx context.Context, authorities []byte) error {
	config := s.Image.Config
	env := map[string]string{}
	for _, variable := range config.Env {
		if name, value, ok := strings.Cut(variable, "="); ok {
			env[name] = value
		}
	}
	maps.Copy(env, s.Plan.Env)

	// The agent may still be booting, and the time should be fresh when it arrives.
	if _, err := api.Hello.Call(ctx, s.agent, wire.None{}); err != nil {
		return err
	}
	// /dev/shm must fill up before memory does, of which a small guest's kernel takes half.
	memory := s.Plan.Limits.Memory
	sharedMemory := (memory - s.Plan.Isolation.MemoryOverhead(memory)) / 4
	if err := s.armTripwire(); err != nil {
		return err
	}
	guest, err := api.Setup.Call(ctx, s.agent, api.SetupRequest{
		Now: time.Now(), Layers: len(s.Image.Layers), Pids: s.Plan.Limits.Pids, SharedMemory: int64(sharedMemory),
		Audit: s.Plan.Audit.Level != policy.AuditOff, FullAudit: s.Plan.Audit.Level == policy.AuditFull, Seccomp: syscalls.Profile(s.Plan),
		User: cmp.Or(s.Plan.User, config.User), Env: env,
		WorkDir: cmp.Or(s.Plan.WorkDir, config.WorkingDir), ImageWorkDir: config.WorkingDir,
	})
	if err != nil {
		return err
	}

	trust := api.TrustRequest{Extra: authorities}
	if !guest.HasRoots {
		trust.Roots = pemcert.System()
	}
	if _, err := api.Trust.Call(ctx, s.agent, trust); err != nil {
		return fmt.Errorf("install the sandbox's certificate authority: %w", err)
	}
	rules, err := briefing(s.Plan)
	if err != nil {
		return err
	}
	for _, file := range []api.File{{Path: briefingPath, Content: rules}, {Path: deniedPath}} {
		if _, err := api.WriteFile.Call(ctx, s.agent, file); err != nil {
			return err
		}
	}
	for _, c := range s.Copies {
		if err := s.copyIn(ctx, c); err != nil {
			return fmt.Errorf("copy files to %s: %w", c.To, err)
		}
	}
	return nil
}

// run starts the task's command, and all that watches it.
func (s *supervisor) run(ctx, services context.Context, argv []string) error {
	// Booting is not the workload's doing, and would take minutes on a small share.
	if err := s.groups.sandbox.LimitCPU(s.Plan.Limits.CPUs); err != nil {
		return fmt.Errorf("limit CPU: %w", err)
	}
	before, err := s.groups.sandbox.Stats()
	if err != nil {
		return err
	}
	s.log.Add(record.Event{Type: record.TypeStart, Source: record.Host, Reason: s.machine.Description})
	stream, err := s.spawn(ctx, api.RunRequest{Argv: argv, Main: true})
	if err != nil {
		return err
	}
	s.result.StartedAt = time.Now().UTC()
	close(s.started)

	go s.watchClock()
	go s.watchCPUTime(before.CPU)
	go s.watchClaim()
	go s.sampleUsage()
	s.draining.Go(func() {
		exit, err := process.Attach(services, stream, process.IO{
			Stdin:  os.NewFile(sandbox.StdinFD, "standard input"),
			Stdout: s.output.to(os.NewFile(sandbox.StdoutFD, "standard output")),
			Stderr: s.output.to(os.NewFile(sandbox.StderrFD, "standard error")),
		})
		if err == nil {
			s.end(&ending{outcome: record.Exited, exit: exit})
		} else if e, ok := errors.AsType[*ending](s.blame(err)); ok {
			s.end(e)
		} else {
			s.end(lost("the %s ended before the command did: %v", s.machineName(), err))
		}
	})
	return nil
}

// spawn starts a command in the guest.
func (s *supervisor) spawn(ctx context.Context, req api.RunRequest) (*wire.Stream, error) {
	resp, stream, err := api.Run.Open(ctx, s.agent, req)
	if err != nil || resp.Failure == "" {
		return stream, err
	}
	_ = stream.Close()
	e := startFailure(errors.New(resp.Failure))
	if resp.ExitCode == record.ExitNotFound || resp.ExitCode == record.ExitCannotExecute {
		e.exit.Code = resp.ExitCode
	}
	return nil, e
}
