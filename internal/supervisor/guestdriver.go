package supervisor

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/audit"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/supervisor/network"
	"github.com/paddock-sandbox/paddock/internal/supervisor/transfer"
	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/policy/plan/briefing"
)

// An agentDriver is the [guestDriver] of a real sandbox. It works through the guest's agent.
type agentDriver struct {
	config sandbox.Config
	argv   []string
	// serving lasts until the last machine has finished.
	serving context.Context

	state     *stateMachine
	stdio     *stdio
	ports     *network.Ports
	egress    *egress.Service
	auditor   audit.Auditor
	lifecycle *lifecycle
	notices   *notices
	transfer  *transfer.Transfer
	keeper    *diskKeeper
	verifier  *verifier
	snapshots *snapshotter

	// adopted is the stream of the main command that came with the machine, if it has moved here.
	adopted *wire.Stream
}

// commandLine combines the plan with the image as Docker does.
func commandLine(p plan.Plan, config image.Config) ([]string, error) {
	if p.KeepsFiles() {
		return []string{plan.IdleCommand}, nil
	}
	entrypoint, command := config.Entrypoint, config.Cmd
	if p.Entrypoint != nil {
		// The image's command is arguments for the image's entrypoint.
		entrypoint, command = p.Entrypoint, nil
	}
	if slices.Equal(entrypoint, []string{""}) {
		entrypoint = nil
	}
	if len(p.Command) > 0 {
		command = p.Command
	}
	argv := slices.Concat(entrypoint, command)
	if len(argv) == 0 {
		return nil, errors.New("no command was given, and the image has none of its own")
	}
	return argv, nil
}

func (d *agentDriver) configureGuest(ctx context.Context, m *instance) error {
	if err := d.verifier.check(); err != nil {
		return err
	}
	if err := m.Refresh(ctx); err != nil {
		return err
	}
	guest, err := agent.Setup.Call(ctx, m.Agent(), d.setupRequest())
	if err != nil {
		return err
	}
	if changesTrustStores(d.config) {
		if err := d.sendAuthorities(ctx, m.Agent(), guest.HasRoots); err != nil {
			return fmt.Errorf("install the sandbox's certificate authority: %w", err)
		}
	}
	if err := d.sendKnownHosts(ctx, m.Agent()); err != nil {
		return fmt.Errorf("install the gateway's SSH host key: %w", err)
	}
	if err := d.sendBriefing(ctx, m.Agent()); err != nil {
		return err
	}
	if err := d.mountVolumes(ctx, m.Agent()); err != nil {
		return err
	}
	if err := d.transfer.SendCopies(ctx, m.Agent()); err != nil {
		return err
	}
	if err := d.adoptCommand(ctx, m); err != nil {
		return err
	}
	return d.startAudit(ctx, m)
}

// adoptCommand comes while the workload is frozen, so that none of the command's output is dropped.
func (d *agentDriver) adoptCommand(ctx context.Context, m *instance) (err error) {
	d.stdio.commandOutput.Store(0)
	if d.config.Move == nil || d.config.Restore == "" || isIdle(d.argv) {
		return nil
	}
	d.stdio.commandOutput.Store(d.config.Move.OutputAt)
	_, d.adopted, err = agent.Adopt.Open(ctx, m.Agent(), agent.AdoptRequest{OutputAt: d.config.Move.OutputAt})
	return err
}

func (d *agentDriver) setupRequest() agent.SetupRequest {
	p, config := d.config.Plan, d.config.Image.Config
	env := map[string]string{}
	for _, variable := range config.Env {
		if name, value, ok := strings.Cut(variable, "="); ok {
			env[name] = value
		}
	}
	maps.Copy(env, p.Env)
	return agent.SetupRequest{
		Pids: p.Limits.Pids, Seccomp: audit.Profile(p), User: cmp.Or(p.User, config.User), Env: env,
		WorkDir: cmp.Or(p.WorkDir, config.WorkingDir), ImageWorkDir: config.WorkingDir,
	}
}

// changesTrustStores reports whether the guest is to trust the sandbox's certificate authority.
// A recovery with no network leaves the trust stores alone, which may be in the workspace.
func changesTrustStores(c sandbox.Config) bool {
	return (c.Kept == nil || len(c.Plan.Egress.Allow) > 0) && !c.Plan.KeepsFiles()
}

// sendAuthorities adds the host's roots for an image that has none.
func (d *agentDriver) sendAuthorities(ctx context.Context, guest *wire.Client, hasRoots bool) error {
	authorities, err := d.egress.EnsureServing()
	if err != nil {
		return err
	}
	_, stream, err := agent.Trust.Open(ctx, guest, authorities)
	if err != nil {
		return err
	}
	if hasRoots {
		return sendRoots(ctx, stream, nil)
	}
	return sendRoots(ctx, stream, pemcert.System())
}

// sendRoots completes agent.Trust or agent.PrepareTrust, and closes its stream. The roots go as
// raw frames, because an emulated guest would take long to parse so much JSON.
func sendRoots(ctx context.Context, stream *wire.Stream, roots []byte) error {
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	frames := stream.Writer(wire.Stdin)
	// Each side of the channel keeps a buffer as large as the largest write.
	for part := range slices.Chunk(roots, 32<<10) {
		if _, err := frames.Write(part); err != nil {
			return err
		}
	}
	if err := frames.Close(); err != nil {
		return err
	}
	return stream.Receive(new(wire.None))
}

func (d *agentDriver) sendKnownHosts(ctx context.Context, guest *wire.Client) error {
	lines, err := d.egress.KnownHosts()
	if err != nil || lines == nil {
		return err
	}
	_, err = agent.WriteFile.Call(ctx, guest, agent.File{Path: egress.KnownHostsPath, Content: lines})
	return err
}

// sendBriefing gives the workload its rules, and an empty list of denials.
func (d *agentDriver) sendBriefing(ctx context.Context, guest *wire.Client) error {
	rules, err := briefing.Text(d.config.Plan)
	if err != nil {
		return err
	}
	d.egress.ForgetDenials()
	for _, file := range []agent.File{{Path: briefing.Path, Content: []byte(rules)}, {Path: briefing.DeniedPath}} {
		if _, err := agent.WriteFile.Call(ctx, guest, file); err != nil {
			return err
		}
	}
	return nil
}

func (d *agentDriver) mountVolumes(ctx context.Context, guest *wire.Client) error {
	var volumes []agent.Volume
	for _, v := range d.config.Plan.Storage.NamedVolumes {
		volumes = append(volumes, agent.Volume{Target: v.Path})
	}
	for _, m := range d.config.Image.Mounts {
		volumes = append(volumes, agent.Volume{Target: m.Path, ReadOnly: true})
	}
	if volumes == nil || d.config.Restore != "" { // a clone has its mounts already
		return nil
	}
	_, err := agent.MountVolumes.Call(ctx, guest, volumes)
	return err
}

// startAudit ends the sandbox if the guest's audit ends, so that no workload runs
// unobserved. In the ordinary course of things the outcome has been decided by then.
func (d *agentDriver) startAudit(ctx context.Context, m *instance) error {
	read, err := d.auditor.Start(ctx, m.Agent())
	if err != nil || read == nil {
		return err
	}
	m.draining.Go(func() {
		err := read(m.active)
		if !m.isRetired() {
			m.end(endingOf(m.exitOrError(err), record.Lost))
		}
	})
	return nil
}

func (*agentDriver) flushFiles(ctx context.Context, m *instance) { _ = flush(ctx, m.Agent()) }

func (d *agentDriver) logMissingEvents() { d.auditor.LogMissingEvents() }

func (d *agentDriver) rename(ctx context.Context, m *instance) (string, error) {
	name := "paddock-" + strings.ToLower(rand.Text()[:10])
	_, err := agent.Rename.Call(ctx, m.Agent(), name)
	return name, err
}

func (d *agentDriver) copyFiles(ctx context.Context, m *instance) error {
	if err := d.transfer.SendWork(ctx, m.Agent()); err != nil {
		return err
	}
	if d.config.Role == sandbox.Task {
		d.transfer.Follow(m.active, m.Agent(), d.lifecycle.isRunning, d.notify)
	}
	if err := d.connectPorts(ctx, m); err != nil {
		return err
	}
	return d.keeper.keep(ctx, m.Agent())
}

func (d *agentDriver) checkCommand(ctx context.Context, m *instance) error {
	stream, err := spawn(ctx, m.Agent(), agent.RunRequest{Argv: d.argv, Main: true, DryRun: true})
	if err != nil {
		return err
	}
	_ = stream.Close()
	return nil
}

func (d *agentDriver) startCommand(ctx context.Context, m *instance) (wait func() *ending, err error) {
	if stream := d.adopted; stream != nil {
		return func() *ending { return d.awaitCommand(m, stream) }, nil
	}
	req := agent.RunRequest{Argv: d.argv, Main: true, KeepChildren: d.config.SaveAs != nil}
	req.Size, req.TTY = d.stdio.terminal()
	stream, err := spawn(ctx, m.Agent(), req)
	if err != nil {
		return nil, err
	}
	return func() *ending { return d.awaitCommand(m, stream) }, nil
}

func (d *agentDriver) notify(line string) { d.notices.add(printable.String(line)) }

// refreshFiles sends what has changed on the host, such as a template that has rendered again.
func (d *agentDriver) refreshFiles(m *instance) error {
	return d.transfer.Refresh(m.active, m.Agent(), d.notify)
}

// connectPorts serves the sandbox's ports for as long as the machine is active.
func (d *agentDriver) connectPorts(ctx context.Context, m *instance) error {
	if d.config.Ports == nil && d.config.GroupPorts == nil {
		return nil
	}
	dialer, onHost := m.Machine.(machine.Dialer)
	if !onHost {
		return d.ports.Serve(ctx, m.active, network.ThroughAgent(m.Agent()))
	}
	namespace, err := dialer.OpenNetwork()
	if err != nil {
		return err
	}
	return d.ports.Serve(ctx, m.active, network.InNamespace(m.active, namespace))
}

// awaitCommand relays the command's streams, and returns what its end means.
func (d *agentDriver) awaitCommand(m *instance, stream *wire.Stream) *ending {
	ctx, cancel := context.WithCancel(d.serving)
	defer cancel()
	exit, err := process.Attach(ctx, stream, d.stdio.forCommand(ctx))
	if err != nil {
		return guestFailure(fmt.Errorf("the %s ended before the command did: %w", m.Name(), m.exitOrError(err)))
	}
	if d.config.SaveAs != nil && exit.Code == 0 && !d.state.hasOutcome() {
		if _, err := d.snapshots.save(d.state.untilOutcome, *d.config.SaveAs); err != nil {
			return lost("the command succeeded, but its snapshot was not saved: %v", sanitize(err))
		}
	}
	return &ending{outcome: record.Exited, exit: exit}
}

func (d *agentDriver) signal(ctx context.Context, m *instance, signal syscall.Signal) error {
	_, err := agent.Signal.Call(ctx, m.Agent(), signal)
	return err
}

// spawn starts a command in the guest. If the agent answers that it cannot, the error is an *ending.
func spawn(ctx context.Context, guest *wire.Client, req agent.RunRequest) (*wire.Stream, error) {
	resp, stream, err := agent.Run.Open(ctx, guest, req)
	if err != nil || resp.Failure == "" {
		return stream, err
	}
	_ = stream.Close()
	e := endingOf(errors.New(resp.Failure), record.StartFailed)
	if resp.ExitCode == record.ExitNotFound || resp.ExitCode == record.ExitCannotExecute {
		e.exit.Code = resp.ExitCode
	}
	return nil, e
}
