package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// collectTimeout bounds each thing that is taken out of a guest: the patch, the baseline,
// the artifacts, a volume.
const collectTimeout = 2 * time.Minute

func withCollectTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, collectTimeout, fmt.Errorf("the sandbox did not hand it over within %s", collectTimeout))
}

// Collect puts the patch, the commits and the artifacts in the record, and writes the volumes back. It
// is called once the workload is dead. The result says what it got, and what it could not.
func (t *Transfer) Collect(guest *wire.Client, result *record.Result) {
	ctx := context.Background()
	// The changes of a sandbox that was saved are in its snapshot, and in the patches of what starts from that.
	if t.WorkspaceDir() != "" && (t.config.SaveAs == nil || t.config.Plan.Verifier != nil) {
		t.CollectPatch(ctx, guest, result)
	}
	if t.config.Plan.Artifacts != nil {
		if err := t.collectArtifacts(ctx, guest, result); err != nil {
			result.OmitAfter("the artifacts", err)
		}
	}
	t.omitKeptVolumes(result)
	for _, v := range t.volumes {
		if err := v.writeBack(ctx, guest, t.config.Plan.Limits.Disk, result); err != nil {
			result.OmitAfter("the volume at "+v.Destination, err)
		}
	}
	for _, c := range t.followed {
		if c.isShared() {
			c.collect(ctx, guest, result)
		}
	}
	t.collectHistory(ctx, guest, result) // last, since it takes the most of the guest's memory
}

// CollectPatch is the part of Collect that puts the patch in the record.
func (t *Transfer) CollectPatch(ctx context.Context, guest *wire.Client, result *record.Result) {
	var changes summary.Changes
	err := atomicfile.Write(filepath.Join(t.config.RecordDir, record.PatchFile), 0o600, func(w io.Writer) (err error) {
		changes, err = t.ReadPatch(ctx, guest, w)
		return err
	})
	if err != nil {
		changes = summary.Changes{Dir: changes.Dir, Commit: changes.Commit, Error: printable.String(err.Error())}
		result.OmitAfter("the patch", err)
	}
	for _, o := range changes.Omitted {
		result.Omit(o.What, o.Reason)
	}
	changes.Omitted = nil
	result.Workspace = &changes
	if t.workspaceWarning != "" {
		result.Note(t.workspaceWarning)
	}
}

// ReadPatch writes the workspace's changes to w. It describes them by parsing the patch, and
// not from what the guest says.
func (t *Transfer) ReadPatch(ctx context.Context, guest *wire.Client, w io.Writer) (summary.Changes, error) {
	ctx, cancel := withCollectTimeout(ctx)
	defer cancel()
	l := t.layout.Load()
	changes := summary.Changes{Dir: printable.String(l.baseline.Dir), Commit: l.commit()}
	digest := record.NewDigest(record.PatchFile)
	report, err := agent.Diff.Call(ctx, guest, l.baseline.Dir, func(r io.Reader) error {
		bounded := &io.LimitedReader{R: r, N: patch.MaxSize + 1}
		err := patch.NewReader(io.TeeReader(bounded, io.MultiWriter(w, digest))).Each(func(h patch.Header) error {
			if changes.Changed > 2*workspace.MaxFiles {
				return errors.New("the patch changes more files than a workspace can have")
			}
			changes.Add(summary.Change{Path: h.Path, Status: h.Status(), Flag: h.Flag()})
			return nil
		})
		if bounded.N == 0 {
			return fmt.Errorf("the changes are over the limit of %s: list large files in .gitignore, and keep them as artifacts", plan.Size(patch.MaxSize))
		}
		return err
	})
	changes.Patch, changes.Omitted, changes.Ignored = new(digest.File()), omissions(report), ignored(report)
	return changes, err
}

func (t *Transfer) collectArtifacts(ctx context.Context, guest *wire.Client, result *record.Result) error {
	dir := filepath.Join(t.config.RecordDir, record.ArtifactsDir)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	wanted := t.config.Plan.Artifacts
	files, omitted, err := gather(ctx, guest, root, agent.GatherRequest{
		Dir:       t.layout.Load().workDir,
		Selection: workspace.Selection{Globs: wanted.Globs, Bytes: int64(wanted.Limit), Files: summary.MaxListed},
	})
	for _, f := range files {
		result.Artifacts = append(result.Artifacts, summary.File{Path: path.Join(record.ArtifactsDir, f.Name), Size: f.Size, SHA256: f.SHA256})
	}
	if err != nil {
		return err
	}
	limits := fmt.Sprintf("the limits on artifacts are %s and %d files", wanted.Limit, summary.MaxListed)
	for _, lost := range omitted.Lost {
		result.Omit(fmt.Sprintf("%.300s", lost.Name), fmt.Sprintf("it %.100s (%s)", lost.Refusal, limits))
	}
	leftOut := fmt.Sprintf("%d left out, as %.300s", omitted.Count, omitted.First)
	switch {
	case omitted.Lossy && (len(omitted.Lost) == 0 || len(omitted.Lost) == workspace.MaxLost): // not all are named
		result.Omit("some artifacts", fmt.Sprintf("%s (%s)", leftOut, limits))
	case omitted.Count > len(omitted.Lost): // only regular files are artifacts
		result.Note("artifacts: " + leftOut)
	}
	return nil
}

// gather stores files of the guest in an empty directory.
func gather(ctx context.Context, guest *wire.Client, into *os.Root, req agent.GatherRequest) (files []workspace.File, omitted workspace.Omissions, err error) {
	ctx, cancel := withCollectTimeout(ctx)
	defer cancel()
	omitted, err = agent.Gather.Call(ctx, guest, req, func(r io.Reader) (err error) {
		files, err = req.Extract(r, workspace.Tree{Root: into})
		return err
	})
	return files, omitted, err
}
