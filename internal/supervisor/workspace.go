package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/embedded"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// work is what the supervisor knows of the files that are to leave its sandbox.
type work struct {
	layout  atomic.Pointer[layout]
	volumes []*writableVolume
	// busy is held by a caller's diff or verifier, and at last by the end.
	busy sync.Mutex
	// evidence is the directory for the plan's verifier, once it has been collected.
	evidence string
	stop     latch
}

// A layout is settled before the command starts, while the guest can still be believed.
type layout struct {
	workDir  string
	baseline agent.Baseline // whose Dir is empty if there is no workspace
}

// prepareWorkspace runs once the guest is set up and audited, before the command.
func (s *supervisor) prepareWorkspace(ctx context.Context, conn *wire.Client) error {
	if err := s.sendVolumes(ctx, conn); err != nil {
		return err
	}
	for _, input := range s.Plan.Inputs {
		err := sendReadOnly(ctx, conn, input.Destination, func() error { return s.sendSource(ctx, conn, input.Source, input.Destination) })
		if err != nil {
			return fmt.Errorf("input: %w", err)
		}
	}

	var (
		l   layout
		err error
	)
	if s.Role == sandbox.Verifier {
		err = s.stageVerifier(ctx, conn)
		l.workDir = s.Plan.Workspace.Dir()
	} else {
		l.baseline, err = s.settleBaseline(ctx, conn)
		l.workDir = l.baseline.Dir
	}
	if err != nil {
		return fmt.Errorf("workspace: %w", err)
	}
	if l.workDir != "" || s.Plan.Artifacts != nil {
		l.workDir, err = agent.Enter.Call(ctx, conn, cmp.Or(s.Plan.WorkDir, l.workDir, s.Image.Config.WorkingDir, "/"))
	}
	s.work.layout.Store(&l)
	return err
}

// settleBaseline keeps the workspace of a snapshot, or else makes the plan's.
func (s *supervisor) settleBaseline(ctx context.Context, conn *wire.Client) (agent.Baseline, error) {
	found, err := agent.FindBaseline.Call(ctx, conn, wire.None{})
	if err != nil {
		return found, err
	}
	w, create := s.Plan.Workspace, true
	switch {
	case w != nil:
		create = w.Path == ""
	case found.Dir != "" || s.Plan.Verifier == nil:
		return found, nil
	default: // a verifier needs something to judge
		w = &plan.Workspace{Path: cmp.Or(strings.TrimSuffix(cmp.Or(s.Plan.WorkDir, s.Image.Config.WorkingDir), "/"), plan.WorkspaceDir)}
	}
	// An image can claim any source. A local directory may have changed, unless it is part
	// of the key to a set-up's result.
	keep := s.From != nil && found.Dir != "" && found.Source == w.Source() && (w.Local == "" || s.Plan.Storage.Setup != nil)

	dir, err := agent.OpenWorkspace.Call(ctx, conn, agent.OpenRequest{Dir: w.Dir(), Create: create, Clear: !keep && w.Path == "" && found.Dir != ""})
	switch {
	case err != nil || keep:
		return found, err
	case w.Git != "":
		if err := fetchRepository(ctx, conn, *w, dir); err != nil {
			return found, fmt.Errorf("fetch %s: %w", w.Source(), err)
		}
	case w.Local != "":
		if err := s.send(ctx, conn, dir, s.OpenWorkspace); err != nil {
			return found, fmt.Errorf("copy %s: %w", w.Local, err)
		}
	}
	return agent.SaveBaseline.Call(ctx, conn, agent.Baseline{Dir: dir, Source: w.Source()})
}

// fetchRepository runs the fetcher as it would any command of the workload's, so that the
// task's user, rules, credentials and audit apply to it.
func fetchRepository(ctx context.Context, conn *wire.Client, w plan.Workspace, dir string) error {
	const path = "/run/paddock/paddock-fetch"
	fetcher, err := embedded.Fetcher.Bytes()
	if err != nil {
		return err
	}
	if err := sendProgram(ctx, conn, path, fetcher); err != nil {
		return err
	}
	resp, stream, err := agent.Run.Open(ctx, conn, agent.RunRequest{Argv: []string{path, w.Git, w.Ref, dir}})
	if err != nil {
		return err
	}
	defer stream.Close()
	if resp.Failure != "" {
		return errors.New(resp.Failure)
	}
	var complaint firstWords
	exit, err := process.Attach(ctx, stream, process.IO{Stderr: &complaint})
	switch {
	case err != nil:
		return err
	case exit == byForce:
		return errors.New("the fetch was killed, probably at the memory limit")
	case exit.Code != 0:
		return errors.New(strings.Join(strings.Fields(string(complaint)), " "))
	}
	return sendProgram(ctx, conn, path, nil) // to free its room on the disk
}

// firstWords keeps the start of what is written to it.
type firstWords []byte

func (f *firstWords) Write(p []byte) (int, error) {
	const enough = 1 << 10
	*f = append(*f, p[:min(len(p), enough-len(*f))]...)
	return len(p), nil
}

// commit returns the baseline's commit, which a snapshot or an image may have made up.
func (l *layout) commit() string {
	if !workspace.IsCommit(l.baseline.Commit) {
		return ""
	}
	return l.baseline.Commit
}
