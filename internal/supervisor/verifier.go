package supervisor

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A latch is a context that can be cancelled before anybody has asked for it.
type latch struct {
	once   sync.Once
	ctx    context.Context
	cancel context.CancelFunc
}

func (l *latch) get() (context.Context, context.CancelFunc) {
	l.once.Do(func() { l.ctx, l.cancel = context.WithCancel(context.Background()) })
	return l.ctx, l.cancel
}

// skipVerifier spares whoever stops the sandbox the wait for its verifier.
func (s *supervisor) skipVerifier() {
	_, cancel := s.work.stop.get()
	cancel()
}

func (s *supervisor) hasVerifier() bool { return s.Plan.Verifier != nil && s.Role != sandbox.Verifier }

// collectEvidence keeps what the plan's verifier will need once the guest is gone.
func (s *supervisor) collectEvidence(ctx context.Context, conn *wire.Client) {
	stopped, _ := s.work.stop.get()
	changes := s.result.Workspace
	if !s.hasVerifier() || stopped.Err() != nil || changes == nil || changes.Patch == nil {
		return
	}
	var err error
	s.work.evidence, err = s.saveEvidence(ctx, conn, func(w io.Writer) error { return record.CopyFile(w, record.Dir(s.RecordDir), *changes.Patch) })
	if err != nil {
		s.result.Note("verifier: " + err.Error())
	}
}

// saveEvidence returns a new directory with the patch and the baseline. The guest may have
// changed since it saved that, and is held to what it said then.
func (s *supervisor) saveEvidence(ctx context.Context, conn *wire.Client, writePatch func(io.Writer) error) (string, error) {
	dir, err := os.MkdirTemp(string(s.dir), "evidence-")
	if err != nil {
		return "", err
	}
	want := s.work.layout.Load().baseline
	err = atomicfile.Write(filepath.Join(dir, agent.EvidencePatch), 0o600, writePatch)
	if err == nil {
		ctx, cancel := collecting(ctx)
		defer cancel()
		_, err = agent.ReadBaseline.Call(ctx, conn, wire.None{}, func(r io.Reader) error {
			return atomicfile.Write(filepath.Join(dir, agent.EvidenceBaseline), 0o600, func(w io.Writer) error {
				digest := record.NewDigest("")
				_, err := io.Copy(io.MultiWriter(w, digest), io.LimitReader(r, min(want.Size, int64(s.Plan.Limits.Disk))))
				if err == nil && digest.File().SHA256 != want.SHA256 {
					err = errors.New("the baseline was changed while the task ran")
				}
				return err
			})
		})
	}
	if err != nil {
		return "", errors.Join(err, os.RemoveAll(dir))
	}
	return dir, nil
}

// verify runs once the sandbox is gone, before its record is sealed.
func (s *supervisor) verify() {
	s.work.busy.Lock() // so that a caller's verifier has gone too
	defer os.RemoveAll(s.work.evidence)
	if !s.hasVerifier() || !s.hasStarted() {
		return
	}
	stopped, _ := s.work.stop.get()
	verdict, err := summary.Verdict{}, errors.New("the sandbox did not hand over its changes")
	if s.work.evidence != "" {
		err = atomicfile.Write(filepath.Join(s.RecordDir, record.VerifierOutput), 0o600, func(w io.Writer) error {
			verdict = s.judge(stopped, *s.Plan.Verifier, s.work.evidence, filepath.Join(s.RecordDir, record.VerifierDir), w)
			return nil
		})
	}
	if err != nil {
		verdict = unverified(err)
	}
	if stopped.Err() != nil && verdict.Status == summary.Unverified {
		verdict.Status, verdict.Message = summary.Skipped, "the task was stopped"
	}
	verdict.Files = s.verifierFiles()
	s.result.Verifier = &verdict
}

// verifierFiles describes what the plan's verifier left in the record.
func (s *supervisor) verifierFiles() (files []summary.File) {
	names := []string{record.VerifierOutput}
	for _, name := range record.PartsOf(filepath.Join(s.RecordDir, record.VerifierDir)) {
		names = append(names, path.Join(record.VerifierDir, name))
	}
	for _, name := range names {
		if content, err := record.Dir(s.RecordDir).Open(name, 0); err == nil {
			digest := record.NewDigest(name)
			if _, err := io.Copy(digest, content); errors.Join(err, content.Close()) == nil {
				files = append(files, digest.File())
			}
		}
	}
	return files
}

// verifyNow serves control.Verify.
func (s *supervisor) verifyNow(ctx context.Context, req control.VerifyRequest, w *bufio.Writer) (verdict summary.Verdict, err error) {
	verifier := s.Plan.Verifier
	if req.Verifier != nil {
		asked, err := req.Verifier.Plan(s.Plan.Limits)
		if err != nil {
			return verdict, wire.Invalid.Wrap(err)
		}
		verifier = &asked
	} else if verifier == nil {
		return verdict, wire.Invalid.Errorf("the sandbox was started with no verifier: give a command")
	}
	err = s.withWorkspace(ctx, func(ctx context.Context) error {
		var evidence string
		err := s.withGuest(ctx, func(conn *wire.Client) (err error) {
			evidence, err = s.saveEvidence(ctx, conn, func(w io.Writer) error {
				_, err := s.readPatch(ctx, conn, w)
				return err
			})
			return err
		})
		if err != nil {
			return err
		}
		defer os.RemoveAll(evidence)
		s.log.Add(record.Event{Type: record.TypeSession, Source: record.Host, Argv: verifier.Command, Reason: "a verifier, in a sandbox of its own"})
		verdict = s.judge(ctx, *verifier, evidence, "", flushing{w})
		return nil
	})
	return verdict, err
}

type flushing struct{ *bufio.Writer }

func (f flushing) Write(p []byte) (int, error) {
	n, err := f.Writer.Write(p)
	return n, cmp.Or(err, f.Flush())
}

func unverified(err error) summary.Verdict {
	return summary.Verdict{Status: summary.Unverified, ExitCode: record.ExitFailure, Message: printable.String(err.Error())}
}

// judge runs a verifier in a sandbox that starts as this one did, and cannot outlive it.
func (s *supervisor) judge(ctx context.Context, v plan.Verifier, evidence, recordDir string, output io.Writer) summary.Verdict {
	r, w, err := os.Pipe()
	if err != nil {
		return unverified(err)
	}
	var relay sync.WaitGroup
	relay.Go(func() {
		_, _ = io.Copy(struct{ io.Writer }{output}, r) // if nobody reads it, the verifier hears so
		_ = r.Close()
	})
	defer relay.Wait()
	box, err := s.Host.Spawn(ctx, s.ForVerifier(v, s.work.layout.Load().baseline.Dir, evidence, recordDir), sandbox.Stdio{Stdout: w, Stderr: w})
	_ = w.Close()
	if err != nil {
		return unverified(err)
	}
	defer box.Destroy(context.WithoutCancel(ctx)) //nolint:errcheck // what is left is swept later
	result, err := box.Wait(ctx)
	if err != nil {
		return unverified(err)
	}

	if strings.HasPrefix(s.Plan.Storage.Snapshot, plan.ForkPrefix) {
		result.Note("the verifier started from the point of the fork, with all that the agent had done by then")
	}
	verdict := summary.Verdict{Status: summary.Failed, ExitCode: result.ExitCode, Message: result.Message, Duration: result.EndedAt.Sub(result.StartedAt)}
	switch {
	case result.Outcome == record.Lost:
		verdict.Status = summary.Unverified
	case result.Outcome == record.Exited && result.ExitCode == 0:
		verdict.Status = summary.Passed
	}
	if text, err := os.ReadFile(filepath.Join(box.RecordDir(), record.ArtifactsDir, sandbox.ScorePath)); err == nil {
		if score, err := strconv.ParseFloat(strings.TrimSpace(string(text)), 64); err == nil && !math.IsNaN(score) && !math.IsInf(score, 0) {
			verdict.Score = &score
		} else {
			result.Note(fmt.Sprintf("the score %.40q is not a number", text))
			verdict.Message = result.Message
		}
	}
	return verdict
}

// stageVerifier prepares a verifier's own sandbox: the baseline, the patch, then its files.
func (s *supervisor) stageVerifier(ctx context.Context, conn *wire.Client) error {
	dir, err := agent.OpenWorkspace.Call(ctx, conn, agent.OpenRequest{Dir: s.Plan.Workspace.Dir(), Create: true})
	if err != nil {
		return err
	}
	if err := s.send(ctx, conn, agent.EvidenceDir, sandbox.Copy{From: s.Evidence}.Open); err != nil {
		return err
	}
	// Files for the workspace wait until the patch, which may put anything in their way, is in.
	place := func(to string) string {
		if below, inside := strings.CutPrefix(path.Clean(to)+"/", dir+"/"); inside {
			to = below
		}
		if path.IsAbs(to) {
			return to
		}
		return path.Join(agent.EvidenceDir, agent.EvidenceFiles, to)
	}
	v := s.Plan.Verifier
	for _, file := range v.Files {
		if err := s.sendSource(ctx, conn, file.Source, place(file.Destination)); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(v.Inline)) {
		if err := sendProgram(ctx, conn, place(name), []byte(v.Inline[name])); err != nil {
			return fmt.Errorf("write %s: %w", name, err)
		}
	}
	if err := sendEntry(ctx, conn, path.Dir(sandbox.ScorePath), tar.TypeDir, nil); err != nil {
		return err
	}
	_, err = agent.Replay.Call(ctx, conn, dir)
	return err
}

// checkVerifier comes before the agent has done work that could not be judged.
func (s *supervisor) checkVerifier(context.Context) error {
	if !s.hasVerifier() {
		return nil
	}
	if err := s.CheckVerifierFiles(); err != nil {
		return fmt.Errorf("verifier: %w", err)
	}
	return nil
}
