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

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/audit"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/supervisor/network"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/heap"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
	"github.com/paddock-sandbox/paddock/policy/plan/briefing"
)

// start builds the sandbox and starts its command. What it starts in the background
// runs until services ends.
func (s *supervisor) start(services context.Context) error {
	ctx, cancel := context.WithTimeoutCause(s.running, bootTimeout, fmt.Errorf("the sandbox did not start within %s", bootTimeout))
	defer cancel()

	if _, err := s.argv(); err != nil {
		return err
	}
	if err := s.settleIn(); err != nil {
		return err
	}
	if err := s.openStores(ctx); err != nil {
		return err
	}
	if err := s.createGroups(); err != nil {
		return err
	}
	if err := s.followSharedCPUs(); err != nil {
		return err
	}
	ids, err := jail.LeaseIDs()
	if err != nil {
		return err
	}
	s.undo = append(s.undo, func() { _ = ids.Close() })
	s.site = newSite(services, s.prepareAudit(ids.Machine))
	s.undo = append(s.undo, func() { s.disarm() })
	net, err := network.New()
	if err != nil {
		return err
	}
	s.undo = append(s.undo, func() { _ = net.Close() })

	var design errgroup.Group
	design.Go(func() (err error) {
		s.blueprint, err = machine.Design(ctx, s.Plan.Isolation, machine.Config{
			Tools: s.Host.Tools(), Limits: s.Plan.Limits, Privileged: s.Plan.Privileged, Layers: s.Image.Layers, Dir: string(s.dir),
			Volumes: s.Disks, Traits: s.traits(), Launched: s.launched,
			Network: net, ID: ids.Machine, Group: s.groups.machine, Workload: s.groups.workload,
		})
		return err
	})
	s.authorities, err = s.startEgress(ctx, services, net, ids.Gateway)
	if err := cmp.Or(err, design.Wait()); err != nil {
		return err
	}
	defer heap.TrimSoon()
	return s.live(ctx)
}

// launched is where the gateway, which starts beside the machine, has to be ready.
func (s *supervisor) launched() error {
	if _, err := s.authorities(); err != nil {
		s.end(startFailure(err)) // so that no template is blamed, and no other machine tried
		return err
	}
	return s.armTripwire(s.isVM())
}

// settleIn makes this process's namespaces usable, and parts it from its starter.
func (s *supervisor) settleIn() error {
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
	if s.Lifetime != sandbox.Attached {
		return cgroup.MoveToRoot()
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

func (s *supervisor) prepareGuest(ctx context.Context) error {
	config := s.Image.Config
	env := map[string]string{}
	for _, variable := range config.Env {
		if name, value, ok := strings.Cut(variable, "="); ok {
			env[name] = value
		}
	}
	maps.Copy(env, s.Plan.Env)

	if err := s.refreshGuest(ctx); err != nil {
		return err
	}
	guest, err := agent.Setup.Call(ctx, s.agent, agent.SetupRequest{
		Pids: s.Plan.Limits.Pids, Seccomp: audit.Profile(s.Plan),
		User: cmp.Or(s.Plan.User, config.User), Env: env,
		WorkDir: cmp.Or(s.Plan.WorkDir, config.WorkingDir), ImageWorkDir: config.WorkingDir,
	})
	if err != nil {
		return err
	}

	if err := s.sendAuthorities(ctx, guest.HasRoots); err != nil {
		return fmt.Errorf("install the sandbox's certificate authority: %w", err)
	}
	rules, err := briefing.Text(s.Plan)
	if err != nil {
		return err
	}
	for _, file := range []agent.File{{Path: briefing.Path, Content: []byte(rules)}, {Path: briefing.DeniedPath}} {
		if _, err := agent.WriteFile.Call(ctx, s.agent, file); err != nil {
			return err
		}
	}
	if err := s.mountVolumes(ctx); err != nil {
		return err
	}
	for _, c := range s.Copies {
		if err := s.copyTo(ctx, s.agent, c); err != nil {
			return fmt.Errorf("copy files to %s: %w", c.To, err)
		}
	}
	return nil
}

// sendAuthorities adds the host's roots for an image that has none. They go as they are:
// an emulated guest would be long over so much JSON.
func (s *supervisor) sendAuthorities(ctx context.Context, hasRoots bool) error {
	extra, err := s.authorities()
	if err != nil {
		return err
	}
	_, stream, err := agent.Trust.Open(ctx, s.agent, extra)
	if err != nil {
		return err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	roots := stream.Writer(wire.Stdin)
	if !hasRoots {
		_, err = roots.Write(pemcert.System())
	}
	return cmp.Or(err, roots.Close(), stream.Receive(new(wire.None)))
}

func (s *supervisor) mountVolumes(ctx context.Context) error {
	if len(s.Disks) == 0 {
		return nil
	}
	var volumes []agent.Volume
	for _, disk := range s.Disks {
		volumes = append(volumes, agent.Volume{Target: disk.Target, ReadOnly: disk.ReadOnly})
	}
	_, err := agent.MountVolumes.Call(ctx, s.agent, volumes)
	return err
}

// spawn starts a command in the guest.
func spawn(ctx context.Context, conn *wire.Client, req agent.RunRequest) (*wire.Stream, error) {
	resp, stream, err := agent.Run.Open(ctx, conn, req)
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
