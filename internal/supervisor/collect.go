package supervisor

import (
	"bufio"
	"cmp"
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
	"github.com/paddock-sandbox/paddock/internal/proto/control"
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

var errNoWorkspace = wire.Invalid.Errorf("the sandbox has no workspace: start it with one")

func collecting(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, collectTimeout, fmt.Errorf("the sandbox did not hand it over within %s", collectTimeout))
}

func (s *supervisor) serveWorkspace(mux wire.Mux) {
	control.Diff.Handle(mux, func(ctx context.Context, _ wire.None, w *bufio.Writer) (changes summary.Changes, err error) {
		err = s.withWorkspace(ctx, func(ctx context.Context) error {
			return s.withGuest(ctx, func(conn *wire.Client) error {
				changes, err = s.readPatch(ctx, conn, w)
				return err
			})
		})
		return changes, err
	})
	control.Verify.Handle(mux, s.verifyNow)
}

// withWorkspace runs use for one caller at a time, and for no longer than the sandbox runs.
func (s *supervisor) withWorkspace(ctx context.Context, use func(context.Context) error) error {
	if err := s.awaitStart(ctx); err != nil {
		return err
	}
	if s.work.layout.Load().baseline.Dir == "" {
		return errNoWorkspace
	}
	if !s.work.busy.TryLock() {
		return wire.Conflict.Errorf("the sandbox is making a patch or running a verifier already: wait for that")
	}
	defer s.work.busy.Unlock()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.running, func() { cancel(wire.Ended.Errorf("the sandbox has ended")) })()
	return fromGuest(use(ctx))
}

// collect runs once the workload is dead, while its agent may still answer.
func (s *supervisor) collect(conn *wire.Client) {
	ctx := context.Background()
	if s.work.layout.Load().baseline.Dir != "" {
		s.collectPatch(ctx, conn)
	}
	if s.Plan.Artifacts != nil {
		if err := s.collectArtifacts(ctx, conn); err != nil {
			s.result.Note("artifacts: " + err.Error())
		}
	}
	for _, v := range s.work.volumes {
		if err := v.writeBack(ctx, conn, s.Plan.Limits.Disk); err != nil {
			s.result.Note(fmt.Sprintf("the volume at %s was not written back: %v", v.Destination, err))
		}
	}
	s.collectEvidence(ctx, conn)
}

func (s *supervisor) collectPatch(ctx context.Context, conn *wire.Client) {
	var changes summary.Changes
	err := atomicfile.Write(filepath.Join(s.RecordDir, record.PatchFile), 0o600, func(w io.Writer) (err error) {
		changes, err = s.readPatch(ctx, conn, w)
		return err
	})
	if err != nil {
		changes = summary.Changes{Dir: changes.Dir, Commit: changes.Commit, Error: printable.String(err.Error())}
		s.result.Note("there is no patch: " + err.Error())
	}
	s.result.Workspace = &changes
}

// readPatch takes nothing on the guest's word: it describes the patch by reading it.
func (s *supervisor) readPatch(ctx context.Context, conn *wire.Client, w io.Writer) (summary.Changes, error) {
	ctx, cancel := collecting(ctx)
	defer cancel()
	l := s.work.layout.Load()
	changes := summary.Changes{Dir: printable.String(l.baseline.Dir), Commit: l.commit()}
	digest := record.NewDigest(record.PatchFile)
	_, err := agent.Diff.Call(ctx, conn, l.baseline.Dir, func(r io.Reader) error {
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
	changes.Patch = new(digest.File())
	return changes, err
}

func (s *supervisor) collectArtifacts(ctx context.Context, conn *wire.Client) error {
	dir := filepath.Join(s.RecordDir, record.ArtifactsDir)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	wanted := s.Plan.Artifacts
	files, omitted, err := gather(ctx, conn, root, agent.GatherRequest{
		Dir:       s.work.layout.Load().workDir,
		Selection: workspace.Selection{Globs: wanted.Globs, Bytes: int64(wanted.Limit), Files: summary.MaxListed},
	})
	for _, f := range files {
		s.result.Artifacts = append(s.result.Artifacts, summary.File{Path: path.Join(record.ArtifactsDir, f.Name), Size: f.Size, SHA256: f.SHA256})
	}
	if omitted.Count > 0 {
		err = cmp.Or(err, fmt.Errorf("%d left out, as %.300s (the limits are %s and %d files)", omitted.Count, omitted.First, wanted.Limit, summary.MaxListed))
	}
	return err
}

// gather stores files of the guest in an empty directory.
func gather(ctx context.Context, conn *wire.Client, into *os.Root, req agent.GatherRequest) (files []workspace.File, omitted workspace.Omissions, err error) {
	ctx, cancel := collecting(ctx)
	defer cancel()
	omitted, err = agent.Gather.Call(ctx, conn, req, func(r io.Reader) (err error) {
		files, err = req.Extract(r, workspace.Tree{Root: into})
		return err
	})
	return files, omitted, err
}
