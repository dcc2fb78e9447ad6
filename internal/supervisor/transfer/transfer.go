// Package transfer moves files between the host and a sandbox's guest. Before the command
// it sends copies, volumes, inputs and the workspace. Meanwhile it keeps the copies up to date.
// Afterwards it collects the patch, the artifacts and the volumes' changes, and believes nothing
// that the guest says of them.
package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// A Transfer moves the files of one sandbox, to and from one machine after another. Calls
// that send files and Collect come one at a time. The others may come concurrently, once
// SendWork has succeeded.
type Transfer struct {
	config sandbox.Config
	// layout is replaced after a reset, while a caller may be reading it.
	layout  atomic.Pointer[layout]
	volumes []*writableVolume
	// followed has one for each of the config's Copies.
	followed []*followedCopy
	// workspaceWarning names the repositories, submodules and LFS files that the workspace lacks.
	workspaceWarning string
	// workspaceLock is held for a caller's patch or verifier, and at last by Close.
	workspaceLock sync.Mutex
}

// A layout is fixed before the command starts, while the guest can still be believed.
type layout struct {
	workDir  string
	baseline agent.Baseline // its Dir is empty if there is no workspace
}

// New returns the transfer for a sandbox.
func New(config sandbox.Config) *Transfer {
	t := &Transfer{config: config}
	for _, c := range config.Copies {
		t.followed = append(t.followed, &followedCopy{Copy: c, config: &t.config, turn: make(chan struct{}, 1)})
	}
	return t
}

// SendCopies sends those of the config's Copies that exist, once another task's files have been removed.
func (t *Transfer) SendCopies(ctx context.Context, guest *wire.Client) error {
	if err := t.discardPaths(ctx, guest); err != nil {
		return err
	}
	for _, c := range t.followed {
		if err := c.sendAll(ctx, guest); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("copy files to %s: %w", c.To, err)
		}
	}
	return nil
}

// SendWork sends the volumes, the inputs, the workspace and the config's Files. The guest
// must be set up and audited, since a repository is fetched in it.
func (t *Transfer) SendWork(ctx context.Context, guest *wire.Client) error {
	p := t.config.Plan
	if err := t.sendVolumes(ctx, guest); err != nil {
		return err
	}
	for _, input := range p.Inputs {
		if err := t.sendReadOnly(ctx, guest, input.Source, input.Destination); err != nil {
			return fmt.Errorf("input: %w", err)
		}
	}
	l, err := t.sendWorkspace(ctx, guest)
	if err != nil {
		return fmt.Errorf("workspace: %w", err)
	}
	if l.workDir != "" || p.Artifacts != nil {
		l.workDir, err = agent.EnterWorkspace.Call(ctx, guest, cmp.Or(p.WorkDir, l.workDir, t.config.Image.Config.WorkingDir, "/"))
		if err != nil {
			return err
		}
	}
	t.layout.Store(&l)
	return t.writeFiles(ctx, guest, cmp.Or(l.workDir, p.WorkDir, t.config.Image.Config.WorkingDir))
}

func (t *Transfer) sendWorkspace(ctx context.Context, guest *wire.Client) (layout, error) {
	if t.config.Role == sandbox.Verifier {
		return layout{workDir: t.config.Plan.Workspace.Dir()}, t.sendEvidence(ctx, guest)
	}
	if t.config.Role == sandbox.Resolver {
		return layout{}, sendFetcher(ctx, guest)
	}
	if kept := t.config.Kept; kept != nil {
		return layout{workDir: kept.Baseline.Dir, baseline: kept.Baseline}, nil
	}
	if move := t.config.Move; move != nil {
		return layout{workDir: move.Baseline.Dir, baseline: move.Baseline}, nil
	}
	baseline, err := t.makeBaseline(ctx, guest)
	return layout{workDir: baseline.Dir, baseline: baseline}, err
}

// writeFiles writes the config's Files as the task's user.
func (t *Transfer) writeFiles(ctx context.Context, guest *wire.Client, workDir string) error {
	for _, name := range slices.Sorted(maps.Keys(t.config.Files)) {
		target := name
		if !path.IsAbs(name) {
			target = path.Join("/", workDir, name)
		}
		if _, err := interact.NewClient(guest).Write(ctx, interact.Path{Path: target}, strings.NewReader(t.config.Files[name])); err != nil {
			return fmt.Errorf("write %s: %w", target, err)
		}
	}
	return nil
}

// WorkspaceDir returns the workspace's path in the guest, or "" if there is none.
func (t *Transfer) WorkspaceDir() string { return t.layout.Load().baseline.Dir }

// LockWorkspace gives one caller at a time the use of the workspace. It does not wait.
func (t *Transfer) LockWorkspace() (unlock func(), err error) {
	if t.WorkspaceDir() == "" {
		return nil, wire.Invalid.Errorf("the sandbox has no workspace: start it with one")
	}
	if !t.workspaceLock.TryLock() {
		return nil, wire.Conflict.Errorf("the sandbox is making a patch or running a verifier already: wait for that")
	}
	return t.workspaceLock.Unlock, nil
}

// Close waits until the workspace is unlocked, and lets nobody lock it again.
func (t *Transfer) Close() { t.workspaceLock.Lock() }
