package transfer

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/judge"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

// A replay makes the workspace of a verifier's sandbox from the evidence.
type replay struct {
	*Transfer
	guest *wire.Client
	brief brief
	// layered is the task's baseline if the sandbox has a layer with the same files, and otherwise nil.
	layered workspace.Baseline
	// scratch is a directory on the host, and files are those open in it and in the evidence.
	scratch string
	files   []*os.File
}

// sendEvidence makes the workspace of a verifier's sandbox: the agent's files as package judge
// has screened them, and then the verifier's own. It leaves the review with the evidence.
func (t *Transfer) sendEvidence(ctx context.Context, guest *wire.Client) (err error) {
	evidence := Evidence(t.config.Evidence)
	r := replay{Transfer: t, guest: guest}
	if err := evidence.read(briefFile, &r.brief); err != nil {
		return err
	}
	r.scratch, err = os.MkdirTemp(string(evidence), "scratch-")
	if err != nil {
		return err
	}
	defer r.close()

	review, err := r.run(ctx)
	if refused, ok := errors.AsType[Refusal](err); ok {
		review.Refusal = refused.Error()
	}
	return errors.Join(err, evidence.write(reviewFile, review))
}

func (r *replay) close() {
	for _, file := range r.files {
		_ = file.Close() // all that was written has been read back
	}
	_ = os.RemoveAll(r.scratch) // or it goes with the evidence
}

func (r *replay) run(ctx context.Context) (review judge.Review, err error) {
	c, err := r.openCase(ctx)
	if err != nil {
		return review, err
	}
	tree, review := c.Screen()
	if r.brief.Tainted {
		review.Add(judge.Finding{Flag: summary.Flag{
			Kind: summary.BaselineChanged, Detail: "the baseline was saved after an agent had run, and cannot be made again without it",
		}})
	}
	switch {
	case review.Refusal != "":
		return review, Refusal{errors.New(review.Refusal)}
	case errors.Is(ctx.Err(), context.DeadlineExceeded) && len(review.Judged) > 0:
		return review, Refusal{errors.New("the changes are too many to look through in the time that a start may take")}
	}
	if err := r.sendOwnFiles(ctx, c.Dir, true); err != nil {
		return review, err
	}
	err = r.furnish(ctx, tree, review)
	if len(review.Judged) > 0 && (errors.Is(err, sandbox.ErrTooLarge) || wire.IsRemote(err) && !isHostFault(err)) {
		err = Refusal{fmt.Errorf("the changes cannot be replayed: %w", err)}
	}
	return review, err
}

// furnish sends the agent's files, and what must come after them.
func (r *replay) furnish(ctx context.Context, tree workspace.Baseline, review judge.Review) error {
	if err := r.sendTree(ctx, review.Dir, tree); err != nil {
		return err
	}
	// The paths of these may lead into the workspace.
	if err := r.sendOwnFiles(ctx, review.Dir, false); err != nil {
		return err
	}
	return r.sendProbes(ctx, review)
}

// openCase puts together the files as the agent found them, and as it left them.
func (r *replay) openCase(ctx context.Context) (*judge.Case, error) {
	p := r.config.Plan
	dir, err := agent.OpenWorkspace.Call(ctx, r.guest, agent.OpenRequest{Dir: p.Workspace.Dir(), Create: true})
	if err != nil {
		return nil, err
	}
	baseline, err := r.load(filepath.Join(r.config.Evidence, agent.EvidenceBaseline))
	if err != nil {
		return nil, err
	}
	if r.brief.Remake == nil && r.layer().Baseline == r.brief.Baseline {
		r.layered = maps.Clone(baseline)
	}
	c := &judge.Case{Verifier: *p.Verifier, Dir: dir, WorkDir: p.WorkDir, Installed: r.installed(ctx, dir)}
	c.Original, err = r.original(ctx, dir, baseline)
	if err != nil {
		return nil, fmt.Errorf("find the files as they were before the agent ran: %w", err)
	}
	for name, content := range r.brief.Given {
		c.Give(name, content)
	}
	if err := r.listOwnFiles(c); err != nil {
		return nil, err
	}
	if r.brief.ForGrader {
		c.Final = c.Original
		return c, nil
	}
	c.Final, err = r.apply(baseline, filepath.Join(r.config.Evidence, agent.EvidencePatch))
	if _, ofHost := errors.AsType[*fs.PathError](err); err != nil && !ofHost {
		err = Refusal{fmt.Errorf("the patch does not apply: %w", err)}
	}
	return c, err
}

// original returns the workspace's files as the first agent found them.
func (r *replay) original(ctx context.Context, dir string, baseline workspace.Baseline) (workspace.Baseline, error) {
	file := filepath.Join(r.scratch, "original")
	if r.brief.Remake != nil {
		config := r.config
		config.Plan.Workspace, config.From = r.brief.Remake, nil
		config.Image = config.Image.WithoutWorkspace() // that layer has what an ancestor was given
		again := New(config)
		made, err := again.makeBaseline(ctx, r.guest)
		if err != nil {
			return nil, err
		}
		again.layout.Store(&layout{baseline: made})
		if err := again.saveBaseline(ctx, r.guest, file); err != nil {
			return nil, err
		}
		return r.load(file)
	}

	found, err := agent.FindBaseline.Call(ctx, r.guest, wire.None{})
	switch {
	case err != nil:
		return nil, err
	case r.brief.Prepared && found.Dir == dir && found.SHA256 == r.brief.Baseline:
		// What the set-up changed is in the patch, and is not the agent's doing.
		r.layout.Store(&layout{baseline: found})
		err := atomicfile.Write(file, 0o600, func(w io.Writer) error {
			_, err := r.ReadPatch(ctx, r.guest, w)
			return err
		})
		if err != nil {
			return nil, err
		}
		return r.apply(baseline, file)
	case found.Dir == dir && found.Source != dir: // the agent got a fresh copy in place of this one
		err = r.clear(ctx, dir, baseline)
	}
	return maps.Clone(baseline), err
}

// clear leaves only what git ignores of a snapshot's workspace. It then sends the baseline's
// rules for that, or the replay would remove those files too.
func (r *replay) clear(ctx context.Context, dir string, baseline workspace.Baseline) error {
	if _, err := agent.OpenWorkspace.Call(ctx, r.guest, agent.OpenRequest{Dir: dir, Clear: true}); err != nil {
		return err
	}
	for name, v := range baseline {
		if path.Base(name) != ".gitignore" {
			continue
		}
		rules, err := io.ReadAll(v.Reader())
		if err != nil {
			return err
		}
		if err := sendProgram(ctx, r.guest, path.Join(dir, name), rules); err != nil {
			return err
		}
	}
	return nil
}

func (r *replay) load(name string) (workspace.Baseline, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	r.files = append(r.files, file)
	return workspace.Load(file)
}

func (r *replay) apply(baseline workspace.Baseline, patchFile string) (workspace.Baseline, error) {
	changes, err := os.Open(patchFile)
	if err != nil {
		return nil, err
	}
	defer changes.Close()
	spool, err := os.CreateTemp(r.scratch, "changed-")
	if err != nil {
		return nil, err
	}
	r.files = append(r.files, spool)
	return judge.Apply(baseline, changes, spool, int64(r.config.Plan.Limits.Disk))
}

// installed returns a [judge.Case.Installed] that lists each directory of the guest once.
func (r *replay) installed(ctx context.Context, dir string) func(string) bool {
	listed, exists := map[string]bool{}, map[string]bool{dir: true}
	var has func(name string) bool
	has = func(name string) bool {
		parent := path.Dir(name)
		if name != dir && !listed[parent] && has(parent) {
			listed[parent] = true
			for _, entry := range r.list(ctx, parent) {
				exists[entry.Path] = true
			}
		}
		return exists[name]
	}
	return func(name string) bool { return has(path.Join(dir, name)) }
}

// listOwnFiles shows the case each of the verifier's files.
func (r *replay) listOwnFiles(c *judge.Case) error {
	v := r.config.Plan.Verifier
	for name, content := range v.Inline {
		if err := c.AddVerifierFile(name, strings.NewReader(content)); err != nil {
			return err
		}
	}
	for _, file := range v.Files {
		source, err := r.config.OpenSource(file.Source)
		if err != nil {
			return err
		}
		archive, w := io.Pipe()
		go func() {
			defer source.Close()
			w.CloseWithError(source.Archive(w, int64(r.config.Plan.Limits.Disk)))
		}()
		err = tarfile.Each(archive, tarfile.NoLimit, func(header *tar.Header, content io.Reader) error {
			if header.Typeflag == tar.TypeDir {
				return nil
			}
			return c.AddVerifierFile(path.Join(file.Destination, header.Name), content)
		})
		_ = archive.Close() // which cannot fail
		if err != nil {
			return fmt.Errorf("read %s: %w", file.Source, err)
		}
	}
	return nil
}

// sendOwnFiles sends those of the verifier's files that are in the workspace, or the others.
// The former are kept aside, for the guest to put over whatever the agent has in their way.
func (r *replay) sendOwnFiles(ctx context.Context, dir string, inWorkspace bool) error {
	place := func(destination string) (string, bool) {
		if below, inside := strings.CutPrefix(path.Clean(destination)+"/", dir+"/"); inside {
			destination = below
		}
		if path.IsAbs(destination) {
			return destination, !inWorkspace
		}
		return path.Join(agent.EvidenceDir, agent.EvidenceFiles, destination), inWorkspace
	}
	v := r.config.Plan.Verifier
	for _, file := range v.Files {
		if to, now := place(file.Destination); now {
			if err := r.sendSource(ctx, r.guest, file.Source, to); err != nil {
				return err
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(v.Inline)) {
		if to, now := place(name); now {
			if err := sendProgram(ctx, r.guest, to, []byte(v.Inline[name])); err != nil {
				return fmt.Errorf("write %s: %w", name, err)
			}
		}
	}
	return nil
}

// sendTree makes the workspace a tree, which the guest takes as a baseline with an empty patch.
// It sends no file that the guest has in a layer.
func (r *replay) sendTree(ctx context.Context, dir string, tree workspace.Baseline) error {
	staged, err := os.MkdirTemp(r.scratch, "tree-")
	if err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(staged, agent.EvidenceBaseline))
	if err != nil {
		return err
	}
	r.files = append(r.files, file)
	buffer := bufio.NewWriterSize(file, 64<<10)
	operation, write := agent.Replay, tree.Write
	if r.layered != nil {
		operation, write = agent.ReplayOnLayer, func(w io.Writer) error { return tree.WriteChanges(w, r.layered) }
	}
	if err := write(buffer); err != nil {
		return err
	}
	if err := errors.Join(buffer.Flush(), os.WriteFile(filepath.Join(staged, agent.EvidencePatch), nil, 0o600)); err != nil {
		return err
	}

	if err := r.send(ctx, r.guest, agent.EvidenceDir, sandbox.Copy{From: staged}.Open); err != nil {
		return err
	}
	_, err = operation.Call(ctx, r.guest, dir)
	return err
}

// sendProbes installs the probes, and makes empty places for a score and for Harbor's rewards.
func (r *replay) sendProbes(ctx context.Context, review judge.Review) error {
	for _, dir := range []string{path.Dir(sandbox.ScorePath), path.Dir(sandbox.RewardPath)} {
		// An input may be mounted there, and a verifier that needs the directory will say so.
		if err := sendEntry(ctx, r.guest, dir, tar.TypeDir, nil); err != nil && !wire.IsRemote(err) {
			return err
		}
	}
	for _, name := range sandbox.ScorePaths() {
		if err := interact.NewClient(r.guest).Remove(ctx, interact.Path{Path: name}); err != nil {
			return fmt.Errorf("remove the image's %s: %w", name, err)
		}
	}
	for name, content := range review.Probes() {
		if err := sendProgram(ctx, r.guest, path.Join(sandbox.ProbeDir, name), []byte(content)); err != nil {
			return fmt.Errorf("install the probes: %w", err)
		}
	}
	for _, pattern := range review.PackageDirs() {
		for _, dir := range r.glob(ctx, pattern) {
			// It may be read-only, and PYTHONPATH loads the probe too.
			if err := sendProgram(ctx, r.guest, path.Join(dir, "paddock-probe.pth"), []byte(judge.PathFile)); err != nil && !wire.IsRemote(err) {
				return fmt.Errorf("install the probes: %w", err)
			}
		}
	}
	return nil
}

// glob returns the first directories of the guest that match an absolute pattern.
func (r *replay) glob(ctx context.Context, pattern string) (dirs []string) {
	const maxDirs = 32
	if !strings.Contains(pattern, "*") {
		return []string{pattern}
	}
	for _, parent := range r.glob(ctx, path.Dir(pattern)) {
		for _, entry := range r.list(ctx, parent) {
			if matches, _ := path.Match(path.Base(pattern), path.Base(entry.Path)); matches && entry.IsDir() && len(dirs) < maxDirs {
				dirs = append(dirs, entry.Path)
			}
		}
	}
	return dirs
}

// list returns the entries of a directory of the guest, and none for anything else.
func (r *replay) list(ctx context.Context, dir string) []interact.FileInfo {
	entries, _ := interact.NewClient(r.guest).List(ctx, interact.Path{Path: dir}, 1) // a guest that has gone fails the next call
	return entries
}
