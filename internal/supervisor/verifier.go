package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/transfer"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A verifier judges a sandbox's changes, each time in a new sandbox: when a caller asks,
// and at the end if the plan says so.
type verifier struct {
	config    sandbox.Manifest
	dir       sandbox.Dir
	lifecycle *lifecycle
	transfer  *transfer.Transfer

	// evidence is the directory for the final run, once it has been collected. It belongs
	// to the main goroutine.
	evidence string
}

// hasFinalRun is false in a verifier's own sandbox, whose plan names the verifier too.
func (v *verifier) hasFinalRun() bool {
	return v.config.Plan.Verifier != nil && v.config.Role != sandbox.Verifier
}

// check fails a start whose work could not be judged at the end.
func (v *verifier) check() error {
	if !v.hasFinalRun() {
		return nil
	}
	if err := v.config.CheckVerifierFiles(); err != nil {
		return fmt.Errorf("verifier: %w", err)
	}
	return nil
}

// choose returns the verifier that a caller asks for.
func (v *verifier) choose(req control.VerifyRequest) (plan.Verifier, error) {
	switch {
	case req.Verifier != nil:
		chosen, err := req.Verifier.Plan(v.config.Plan.Limits)
		return chosen, wire.Invalid.Wrap(err)
	case v.config.Plan.Verifier == nil:
		return plan.Verifier{}, wire.Invalid.Errorf("the sandbox was started with no verifier: give a command")
	}
	return *v.config.Plan.Verifier, nil
}

// runNow judges the changes so far. The caller has locked the workspace.
func (v *verifier) runNow(ctx context.Context, chosen plan.Verifier, output io.Writer) (summary.Verdict, error) {
	var evidence string
	err := v.lifecycle.withRunningMachine(ctx, func(m *instance) (err error) {
		evidence, err = v.transfer.SaveEvidence(ctx, m.Agent(), string(v.dir), func(w io.Writer) error {
			_, err := v.transfer.ReadPatch(ctx, m.Agent(), w)
			return err
		})
		return err
	})
	if err != nil {
		return summary.Verdict{}, err
	}
	defer os.RemoveAll(evidence)
	v.lifecycle.log(record.Event{Type: record.TypeSession, Source: record.Host, Argv: chosen.Command, Reason: "a verifier, in a sandbox of its own"})
	return v.run(ctx, chosen, evidence, "", output), nil
}

// collectEvidence keeps what the final run will need once the guest is gone. The result
// has its patch already.
func (v *verifier) collectEvidence(guest *wire.Client, result *record.Result) {
	changes := result.Workspace
	if !v.hasFinalRun() || v.lifecycle.state.verifierCtx.Err() != nil || changes == nil || changes.Patch == nil {
		return
	}
	evidence, err := v.transfer.SaveEvidence(context.Background(), guest, string(v.dir), func(w io.Writer) error {
		return record.CopyFile(w, record.Dir(v.config.RecordDir), *changes.Patch)
	})
	if err != nil {
		result.Note("verifier: " + err.Error())
		return
	}
	v.evidence = evidence
}

// runFinal runs the plan's verifier once the sandbox is gone, and before its record is
// sealed. It returns nil if there is nothing to judge.
func (v *verifier) runFinal() *summary.Verdict {
	state := v.lifecycle.state
	if !v.hasFinalRun() || !state.hasStarted() {
		return nil
	}
	verdict := v.runIntoRecord(state.verifierCtx)
	if state.verifierCtx.Err() != nil && verdict.Status == summary.Unverified {
		verdict.Status, verdict.Message = summary.Skipped, "the task was stopped"
	}
	verdict.Files = verifierFiles(v.config.RecordDir)
	return &verdict
}

func (v *verifier) runIntoRecord(ctx context.Context) (verdict summary.Verdict) {
	if v.evidence == "" {
		return unverified(errors.New("the sandbox did not hand over its changes"))
	}
	defer os.RemoveAll(v.evidence)
	recordDir := v.config.RecordDir
	err := atomicfile.Write(filepath.Join(recordDir, record.VerifierOutput), 0o600, func(w io.Writer) error {
		verdict = v.run(ctx, *v.config.Plan.Verifier, v.evidence, filepath.Join(recordDir, record.VerifierDir), w)
		return nil
	})
	if err != nil {
		return unverified(err)
	}
	return verdict
}

// run runs a verifier in a sandbox that starts as this one did, and cannot outlive it.
func (v *verifier) run(ctx context.Context, chosen plan.Verifier, evidence, recordDir string, output io.Writer) summary.Verdict {
	r, w, err := os.Pipe()
	if err != nil {
		return unverified(err)
	}
	var relay sync.WaitGroup
	relay.Go(func() {
		_, _ = io.Copy(struct{ io.Writer }{output}, r)
		_ = r.Close() // so that the verifier finds out if nobody reads its output
	})
	defer relay.Wait()
	config := v.config.ForVerifier(chosen, v.transfer.WorkspaceDir(), evidence, recordDir)
	box, err := v.config.Host.Spawn(ctx, config, sandbox.Stdio{Stdout: w, Stderr: w})
	_ = w.Close()
	if err != nil {
		return unverified(err)
	}
	defer box.Destroy(context.WithoutCancel(ctx)) //nolint:errcheck // what is left is swept later
	result, err := box.Wait(ctx)
	if err != nil {
		return unverified(err)
	}

	if strings.HasPrefix(v.config.Plan.Storage.Snapshot, plan.ForkPrefix) {
		result.Note("the verifier started from the point of the fork, with all that the agent had done by then")
	}
	score, err := readScore(box.RecordDir())
	if err != nil {
		result.Note(err.Error())
	}
	verdict := summary.Verdict{Status: summary.Failed, ExitCode: result.ExitCode, Score: score, Message: result.Message, Duration: result.EndedAt.Sub(result.StartedAt)}
	switch {
	case result.Outcome == record.Lost:
		verdict.Status = summary.Unverified
	case result.Outcome == record.Exited && result.ExitCode == 0:
		verdict.Status = summary.Passed
	}
	return verdict
}

// readScore returns nil if the verifier with this record gave no score.
func readScore(recordDir string) (*float64, error) {
	text, err := os.ReadFile(filepath.Join(recordDir, record.ArtifactsDir, sandbox.ScorePath))
	if err != nil {
		return nil, nil //nolint:nilerr // a score is optional
	}
	score, err := strconv.ParseFloat(strings.TrimSpace(string(text)), 64)
	if err != nil || math.IsNaN(score) || math.IsInf(score, 0) {
		return nil, fmt.Errorf("the score %.40q is not a number", text)
	}
	return &score, nil
}

func unverified(err error) summary.Verdict {
	return summary.Verdict{Status: summary.Unverified, ExitCode: record.ExitFailure, Message: printable.String(err.Error())}
}

// verifierFiles describes what the final run left in the record.
func verifierFiles(recordDir string) (files []summary.File) {
	names := []string{record.VerifierOutput}
	for _, name := range record.PartsOf(filepath.Join(recordDir, record.VerifierDir)) {
		names = append(names, path.Join(record.VerifierDir, name))
	}
	for _, name := range names {
		content, err := record.Dir(recordDir).Open(name, 0)
		if err != nil {
			continue
		}
		digest := record.NewDigest(name)
		_, readErr := io.Copy(digest, content)
		closeErr := content.Close()
		if readErr == nil && closeErr == nil {
			files = append(files, digest.File())
		}
	}
	return files
}
