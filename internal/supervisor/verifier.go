package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/judge"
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
	access    func() plan.Access // the task's

	// evidence is for the final run, and evidenceErr says why there is none. They belong to
	// the main goroutine.
	evidence    transfer.Evidence
	evidenceErr error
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
	var evidence transfer.Evidence
	err := v.lifecycle.withRunningMachine(ctx, func(m *instance) (err error) {
		evidence, err = v.saveEvidence(ctx, m, nil)
		return err
	})
	if _, refused := errors.AsType[transfer.Refusal](err); refused && !v.lifecycle.state.hasOutcome() {
		return rejected(err.Error()), nil
	} else if err != nil {
		return summary.Verdict{}, err
	}
	defer os.RemoveAll(string(evidence))
	v.lifecycle.log(record.Event{Type: record.TypeSession, Source: record.Host, Argv: chosen.Command, Reason: "a verifier, in a sandbox of its own"})
	verdict := v.run(ctx, chosen, evidence, string(evidence), output)
	copyTraffic(string(evidence), v.lifecycle.log)
	return verdict, nil
}

// copyTraffic passes on what a verifier and its grader contacted and spent, since their records below dir are not kept.
func copyTraffic(dir string, log func(record.Event)) {
	kept := []record.Type{record.TypeNet, record.TypeDNS, record.TypeClose, record.TypeHTTP, record.TypeLogin, record.TypeTripwire}
	for _, name := range []string{record.VerifierDir, record.GraderDir} {
		_, err := record.Read(filepath.Join(dir, name), func(e record.Event) {
			if slices.Contains(kept, e.Type) || e.Type == record.TypeLost && slices.Contains(kept, e.Of) {
				e.By = "the " + name
				log(e)
			}
		})
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			log(record.Event{Type: record.TypeLost, Source: record.Host, Of: record.TypeNet, Reason: "the log of a verifier could not be read"})
		}
	}
}

// saveEvidence takes the patch from the record if that has one, and otherwise from the guest.
func (v *verifier) saveEvidence(ctx context.Context, m *instance, recorded *summary.File) (transfer.Evidence, error) {
	evidence, err := v.transfer.SaveEvidence(ctx, m.Agent(), string(v.dir), func(w io.Writer) error {
		if recorded != nil {
			return record.CopyFile(w, record.Dir(v.config.RecordDir), *recorded)
		}
		changes, err := v.transfer.ReadPatch(ctx, m.Agent(), w)
		if err == nil && len(changes.Omitted) > 0 { // or the agent could choose what is not judged
			err = fmt.Errorf("the patch lacks %s: %s", changes.Omitted[0].What, changes.Omitted[0].Reason)
		}
		return err
	})
	if err != nil && m.Died() {
		return "", errNoChanges
	}
	return evidence, err
}

var errNoChanges = errors.New("the sandbox ended before it had handed over its changes")

// collectEvidence keeps what the final run will need once the guest is gone. If some work did
// not come back, a second try shows whether the patch is whole, and if not whose fault that is.
func (v *verifier) collectEvidence(m *instance, result record.Result) {
	if !v.hasFinalRun() || v.lifecycle.state.verifierCtx.Err() != nil || result.Workspace == nil {
		return
	}
	recorded := result.Workspace.Patch
	if len(result.Omitted) > 0 {
		recorded = nil
	}
	v.evidence, v.evidenceErr = v.saveEvidence(context.Background(), m, recorded)
}

// runFinal runs the plan's verifier once the sandbox is gone, and before its record is
// sealed. It returns nil if there is nothing to judge.
func (v *verifier) runFinal(task record.Result) *summary.Verdict {
	state := v.lifecycle.state
	if !v.hasFinalRun() || !state.hasStarted() {
		return nil
	}
	verdict := v.judgeTask(state.verifierCtx, task)
	switch {
	case state.verifierCtx.Err() != nil && verdict.Status == summary.Unverified:
		verdict.Status, verdict.Message = summary.Skipped, "the task was stopped"
	case task.Outcome == record.Lost && !task.Crashed && verdict.Status == summary.Failed:
		verdict.Status, verdict.Message = summary.Unverified, "the sandbox was lost before the agent had finished"
	}
	verdict.Files = verifierFiles(v.config.RecordDir)
	return &verdict
}

func (v *verifier) judgeTask(ctx context.Context, task record.Result) (verdict summary.Verdict) {
	defer os.RemoveAll(string(v.evidence))
	_, refused := errors.AsType[transfer.Refusal](v.evidenceErr)
	switch {
	case task.Crashed:
		return rejected("the workload brought its sandbox down")
	case refused:
		return rejected(v.evidenceErr.Error())
	case v.evidence == "" && (task.Outcome == record.OOM || v.lifecycle.state.tripwireEnding() != nil) && ctx.Err() == nil:
		return rejected("the workload had its sandbox killed before that had handed over its changes")
	case v.evidence == "":
		return unverified(cmp.Or(v.evidenceErr, errNoChanges))
	}
	recordDir := v.config.RecordDir
	err := atomicfile.Write(filepath.Join(recordDir, record.VerifierOutput), 0o600, func(w io.Writer) error {
		verdict = v.run(ctx, *v.config.Plan.Verifier, v.evidence, recordDir, w)
		return nil
	})
	if err != nil {
		return unverified(err)
	}
	return verdict
}

// run runs a verifier, and then any grader. Their records go below recordDir.
func (v *verifier) run(ctx context.Context, chosen plan.Verifier, evidence transfer.Evidence, recordDir string, output io.Writer) summary.Verdict {
	var transcript *os.File
	testOutput := output
	if chosen.Grader != nil {
		var err error
		transcript, err = os.Create(filepath.Join(string(evidence), "output"))
		if err != nil {
			return unverified(err)
		}
		defer transcript.Close()
		testOutput = io.MultiWriter(transcript, output)
	}
	config := v.config.ForVerifier(chosen, v.transfer.WorkspaceDir(), string(evidence), filepath.Join(recordDir, record.VerifierDir))
	result, runErr := v.runSandbox(ctx, config, nil, testOutput)
	review, err := evidence.Review()
	switch {
	case review.Refusal != "":
		return rejected(review.Refusal)
	case (errors.Is(runErr, wire.NoCommand) || errors.Is(runErr, wire.CannotRun)) && review.IsAgentsProgram(chosen.Command[0], config.Plan.WorkDir):
		return rejected(runErr.Error())
	case runErr != nil || err != nil:
		return unverified(cmp.Or(runErr, err))
	}
	flags, err := review.Flags(config.Plan.Audit.Level, auditLog(config.RecordDir), auditLog(v.config.RecordDir))
	if err != nil {
		return unverified(err)
	}

	verdict := review.Verdict(result, config.RecordDir)
	switch {
	case chosen.Grader != nil && result.Outcome == record.Exited:
		verdict = v.grade(ctx, chosen, evidence, filepath.Join(recordDir, record.GraderDir), result, transcript, output)
	case chosen.Grader != nil, slices.ContainsFunc(flags, func(f summary.Flag) bool { return f.Kind == summary.ScoreWritten }):
		verdict.Score = nil
	}
	verdict.Flags, verdict.Undone = flags, review.Undone
	return verdict
}

// grade has the grader turn the verifier's output and exit status into a verdict. Nothing that
// the agent wrote is in its sandbox, so nothing can write the score but the grader.
func (v *verifier) grade(
	ctx context.Context, chosen plan.Verifier, evidence transfer.Evidence, recordDir string, tests record.Result, transcript *os.File, output io.Writer,
) summary.Verdict {
	_, err := transcript.Seek(0, io.SeekStart)
	if err := errors.Join(err, evidence.HideChanges()); err != nil {
		return unverified(err)
	}
	chosen.Command, chosen.Grader = chosen.Grader, nil
	config := v.config.ForVerifier(chosen, v.transfer.WorkspaceDir(), string(evidence), recordDir)
	config.Plan.Env["PADDOCK_STATUS"] = strconv.Itoa(tests.ExitCode)
	result, err := v.runSandbox(ctx, config, transcript, output)
	if err != nil {
		return unverified(fmt.Errorf("the grader: %w", err))
	}
	// The verifier's files may name a reward that the first sandbox wrote, and the grader does not.
	verdict := judge.Review{}.Verdict(result, recordDir)
	verdict.Duration += tests.EndedAt.Sub(tests.StartedAt)
	return verdict
}

// runSandbox runs a sandbox that cannot outlive this one. It fails if the sandbox does not
// start, or ends for a reason that says nothing of the code in it.
func (v *verifier) runSandbox(ctx context.Context, config sandbox.Config, input *os.File, output io.Writer) (record.Result, error) {
	config.Permission = v.access().Permission
	r, w, err := os.Pipe()
	if err != nil {
		return record.Result{}, err
	}
	var relay sync.WaitGroup
	relay.Go(func() {
		_, _ = io.Copy(struct{ io.Writer }{output}, r)
		_ = r.Close() // so that the verifier finds out if nobody reads its output
	})
	defer relay.Wait()
	box, err := v.config.Host.Spawn(ctx, config, sandbox.Stdio{Stdin: input, Stdout: w, Stderr: w})
	_ = w.Close()
	if err != nil {
		return record.Result{}, err
	}
	defer box.Destroy(context.WithoutCancel(ctx)) //nolint:errcheck // what is left is swept later
	result, err := box.Wait(ctx)
	if err != nil {
		return result, err
	}
	provoked := result.Crashed
	if result.Outcome == record.Killed {
		err = auditLog(config.RecordDir)(func(e record.Event) {
			provoked = provoked || e.Type == record.TypeLimit || e.Type == record.TypeTripwire
		})
	}
	if (result.Outcome == record.Lost || result.Outcome == record.Killed) && !provoked {
		return result, errors.New(result.Message)
	}
	return result, err
}

func auditLog(recordDir string) judge.Log {
	return func(visit func(record.Event)) error {
		_, err := record.Read(recordDir, visit)
		return err
	}
}

// rejected is the verdict on work that the agent made impossible to judge.
func rejected(why string) summary.Verdict {
	return summary.Verdict{Status: summary.Failed, Message: printable.String(why)}
}

func unverified(err error) summary.Verdict {
	return summary.Verdict{Status: summary.Unverified, ExitCode: record.ExitFailure, Message: printable.String(err.Error())}
}

// verifierFiles describes what the final run left in the record.
func verifierFiles(recordDir string) (files []summary.File) {
	names := []string{record.VerifierOutput}
	for _, dir := range []string{record.VerifierDir, record.GraderDir} {
		for _, name := range record.PartsOf(filepath.Join(recordDir, dir)) {
			names = append(names, path.Join(dir, name))
		}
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
