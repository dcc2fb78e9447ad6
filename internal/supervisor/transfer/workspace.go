package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/files/gitrepo"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// makeBaseline keeps the workspace of a snapshot, or else makes the plan's.
func (t *Transfer) makeBaseline(ctx context.Context, guest *wire.Client) (agent.Baseline, error) {
	found, err := agent.FindBaseline.Call(ctx, guest, wire.None{})
	if err != nil {
		return found, err
	}
	w, create := t.config.Plan.Workspace, true
	switch {
	case w != nil:
		create = w.Path == ""
	case found.Dir != "" || t.config.Plan.Verifier == nil:
		return found, nil
	default: // a verifier needs something to judge
		workDir := cmp.Or(t.config.Plan.WorkDir, t.config.Image.Config.WorkingDir)
		w = &plan.Workspace{Path: cmp.Or(strings.TrimSuffix(workDir, "/"), plan.WorkspaceDir)}
	}
	// Only a snapshot's workspace is kept, since an image can claim any source. A local directory
	// may have changed since the snapshot, unless that is a set-up's, whose key covers it.
	keep := t.config.From != nil && found.Dir != "" && found.Source == w.Source() && (w.Local == "" || t.setupHadWorkspace())

	dir, err := agent.OpenWorkspace.Call(ctx, guest, agent.OpenRequest{Dir: w.Dir(), Create: create, Clear: !keep && w.Path == "" && found.Dir != ""})
	wanted := agent.Baseline{Dir: dir, Source: w.Source()}
	switch layer := t.layer(); {
	case err != nil || keep:
		return found, err
	case w.Git != "":
		if err := t.fetchRepository(ctx, guest, *w, dir); err != nil {
			return found, fmt.Errorf("fetch %s: %w", w.Source(), err)
		}
	case w.Local != "" && layer.Baseline != "":
		if _, err := agent.PlaceLayer.Call(ctx, guest, dir); err != nil {
			return found, fmt.Errorf("copy %s: %w", w.Local, err)
		}
		wanted.SHA256, t.workspaceWarning = layer.Baseline, layer.Warning
	case w.Local != "":
		if err := t.send(ctx, guest, dir, t.config.OpenWorkspace); err != nil {
			return found, fmt.Errorf("copy %s: %w", w.Local, err)
		}
	}
	saved, err := agent.SaveBaseline.Call(ctx, guest, wanted)
	// An agent of an earlier release takes a stand-in for the user's own commit.
	if err == nil && saved.StartSHA256 == "" && w.Local != "" && !t.config.HasCheckedOut(saved.Commit) {
		saved.Commit = ""
	}
	return saved, err
}

// layer describes the layer from which the sandbox gets its local workspace, and is zero if there is
// none. The one under saved memory is an earlier sandbox's, which has used it.
func (t *Transfer) layer() image.Workspace {
	if t.config.Restore != "" {
		return image.Workspace{}
	}
	return t.config.Image.Workspace
}

// setupHadWorkspace reports whether the sandbox starts from a set-up that was given the plan's workspace.
func (t *Transfer) setupHadWorkspace() bool {
	s := t.config.Plan.Storage
	return s.Setup != nil && !s.SetupWithoutWorkspace
}

// fetchRepository runs the fetcher as it would any command of the workload's, so that the
// task's user, rules, credentials and audit apply to it.
func (t *Transfer) fetchRepository(ctx context.Context, guest *wire.Client, w plan.Workspace, dir string) error {
	if err := sendFetcher(ctx, guest); err != nil {
		return err
	}
	if t.config.Commit != "" {
		w.Ref += ":" + t.config.Commit
	}
	resp, stream, err := agent.Run.Open(ctx, guest, agent.RunRequest{Argv: []string{sandbox.FetcherPath, w.Git, w.Ref, dir}})
	if err != nil {
		return err
	}
	defer stream.Close()
	if resp.Failure != "" {
		return errors.New(resp.Failure)
	}
	var stderr headBuffer
	exit, err := process.Attach(ctx, stream, process.IO{Stderr: &stderr})
	said := strings.Join(strings.Fields(string(stderr)), " ")
	switch {
	case err != nil:
		return err
	case exit == process.Killed(int(syscall.SIGKILL)):
		return errors.New("the fetch was killed, probably at the memory limit")
	case exit.Code != 0:
		return errors.New(said)
	}
	t.workspaceWarning = said
	return sendProgram(ctx, guest, sandbox.FetcherPath, nil) // to free its room on the disk
}

func sendFetcher(ctx context.Context, guest *wire.Client) error {
	fetcher, err := embedded.Fetcher.Bytes()
	if err != nil {
		return err
	}
	return sendProgram(ctx, guest, sandbox.FetcherPath, fetcher)
}

// A headBuffer keeps the start of what is written to it.
type headBuffer []byte

func (b *headBuffer) Write(p []byte) (int, error) {
	const enough = 1 << 10
	*b = append(*b, p[:min(len(p), enough-len(*b))]...)
	return len(p), nil
}

// commit returns the baseline's commit, which a snapshot or an image may have made up.
func (l *layout) commit() string {
	if !gitrepo.IsID(l.baseline.Commit) {
		return ""
	}
	return l.baseline.Commit
}
