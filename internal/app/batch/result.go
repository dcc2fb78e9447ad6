package batch

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// version is the format of a batch's directory.
const version = 1

// maxDenied is how many denied hosts a result names.
const maxDenied = 20

// A Status says what a trial counts as.
type Status string

// The statuses.
const (
	// Passed means that the verifier passed the trial with no flag or, with no verifier,
	// that the command exited with 0 and all of its work came back.
	Passed Status = "passed"
	// Flagged means that the verifier passed the trial, but with signs of cheating.
	Flagged Status = "flagged"
	// Failed means that the agent fell short, or caused whatever else went wrong.
	Failed Status = "failed"
	// Errored means that Paddock or the host failed the trial. It says nothing of the task.
	Errored Status = "error"
	// Tampered is never stored. [Check] gives it to a line that its record does not bear out.
	Tampered Status = "tampered"
)

// A Result is a line of results.jsonl.
type Result struct {
	Version  int            `json:"version"`
	ID       string         `json:"id"`
	Trial    int            `json:"trial"`
	Status   Status         `json:"status"`
	Outcome  record.Outcome `json:"outcome"`
	ExitCode int            `json:"exit_code"`
	Score    *float64       `json:"score,omitempty"`
	Flags    []string       `json:"flags,omitempty"`
	Message  string         `json:"message,omitempty"`
	// Rewards and Verification, which is [Shared] or [Separate], are a Harbor task's.
	Rewards      map[string]float64 `json:"rewards,omitempty"`
	Verification string             `json:"verification,omitempty"`

	Seed       uint32            `json:"seed"`
	Labels     map[string]string `json:"labels,omitempty"`
	TaskDigest string            `json:"task_digest"`
	// EnvFingerprint covers the values of the task's variables that TaskDigest leaves out.
	EnvFingerprint string `json:"env_fingerprint,omitempty"`
	// ContentDigest covers the files that the trial took from the batch's machine.
	ContentDigest string `json:"content_digest,omitempty"`
	// Baseline is the image or snapshot that the trial started from.
	Baseline       string `json:"baseline,omitempty"`
	BaselineDigest string `json:"baseline_digest,omitempty"`
	// MountDigests are those of the mounted images, in their order.
	MountDigests []string `json:"image_mount_digests,omitempty"`
	// Images are all that a Harbor task's trial and its verifiers ran in, or were built from.
	Images []ImageUse `json:"images,omitempty"`
	// Commit is that of a fetched repository.
	Commit string `json:"commit,omitempty"`

	Node      string        `json:"node,omitempty"`
	Attempts  int           `json:"attempts"`
	StartedAt time.Time     `json:"started_at,omitzero"`
	Duration  time.Duration `json:"duration_ns"`
	Usage     summary.Usage `json:"usage"`
	// Tokens include those of earlier attempts that left a record.
	Tokens Tokens `json:"tokens"`
	// Denied counts the refused connections and requests, by host.
	Denied map[string]int `json:"denied,omitempty"`
	// Record is a path in the batch's directory, unless the trial had no sandbox.
	Record string `json:"record,omitempty"`

	// Unverified is set by [Check] if the key that sealed the record is not trusted.
	Unverified bool `json:"-"`

	metered bool // some credential's tokens were counted
	// cutOff is why the trial was refused a request, if the batch's own tokens ran out.
	cutOff string
}

// Tokens are what models' APIs said that they used.
type Tokens struct {
	Input  int `json:"input"`
	Output int `json:"output"`
}

// Total returns what counts against a budget.
func (t Tokens) Total() int { return t.Input + t.Output }

// setError describes an attempt that left no usable record.
func (r *Result) setError(err error, cause trial.Cause) {
	r.Status, r.ExitCode, r.Message = Errored, record.ExitFailure, err.Error()
	r.Outcome = record.StartFailed
	if cause == "" {
		r.Outcome = record.Lost
	}
}

// A logDigest is what a trial's audit log adds to its result.
type logDigest struct {
	tokens Tokens
	cutOff string
	denied map[string]int
	// hitLimit explains a kill, and fault is why Paddock or an operator first failed one of the workload's requests.
	hitLimit bool
	fault    string
}

// interventions are the denials of what a trial had when it started.
var interventions = []plan.DenialCode{plan.DenyQuarantined, plan.DenyRevoked, plan.DenyPolicyChanged}

func (d *logDigest) add(e record.Event) {
	d.tokens.Input += max(0, e.ModelUse.InputTokens)
	d.tokens.Output += max(0, e.ModelUse.OutputTokens)
	if e.Code == plan.DenyBatchBudget {
		d.cutOff = e.Reason
	}
	d.hitLimit = d.hitLimit || e.Type == record.TypeLimit || e.Type == record.TypeTripwire
	if e.Fault && d.fault == "" {
		d.fault = "Paddock failed a request: " + e.Reason
	}
	if slices.Contains(interventions, e.Code) && d.fault == "" {
		d.fault = "an operator intervened: " + e.Reason
	}
	e, times := e.Unmerged()
	if e.Type == record.TypeNet && e.Verdict == record.Deny && e.Host != "" && (len(d.denied) < maxDenied || d.denied[e.Host] > 0) {
		d.denied[e.Host] += times
	}
}

// addRecord adds the record at dir, which must fit its seal, to log, and its tokens and denials to the result.
func (r *Result) addRecord(dir string, trust record.Trust, log *logDigest) (record.Finding, error) {
	log.tokens, log.hitLimit = Tokens{}, false // which are each sandbox's own
	finding, err := record.Inspect(record.Dir(dir), trust, log.add)
	if err != nil {
		return finding, err
	}
	if finding.Condition != record.Intact && finding.Condition != record.Unverified {
		return finding, errors.New(finding.String())
	}
	ended := finding.Result
	for _, output := range ended.Output {
		if err := record.CopyFile(io.Discard, record.Dir(dir), output); err != nil {
			return finding, err
		}
	}
	// The totals have the requests that a full log lacks, but a record of an earlier release has no totals.
	var totals Tokens
	for _, model := range ended.Models {
		totals.Input += model.InputTokens
		totals.Output += model.OutputTokens
	}
	r.Tokens.Input += max(totals.Input, log.tokens.Input)
	r.Tokens.Output += max(totals.Output, log.tokens.Output)
	r.cutOff = log.cutOff
	if len(log.denied) > 0 {
		r.Denied = log.denied
	}
	return finding, nil
}

// readRecord fills in the result from the record at dir, which must fit its seal.
func (r *Result) readRecord(dir string, trust record.Trust) (record.Finding, error) {
	log := logDigest{denied: map[string]int{}}
	finding, err := r.addRecord(dir, trust, &log)
	if err != nil {
		return finding, err
	}
	ended := finding.Result
	r.Outcome, r.ExitCode, r.Usage = ended.Outcome, ended.ExitCode, ended.Usage
	r.Baseline, r.BaselineDigest = cmp.Or(ended.Plan.Storage.Snapshot, ended.Plan.Image), ended.ImageDigest
	r.MountDigests = ended.MountDigests
	if ended.Snapshot != nil && ended.Plan.Storage.Snapshot != "" {
		r.BaselineDigest = ended.Snapshot.Digest
	}
	if w := ended.Plan.Workspace; w != nil && w.Git != "" && ended.Workspace != nil {
		r.Commit = ended.Workspace.Commit
	}
	r.metered = slices.ContainsFunc(ended.Plan.Credentials, func(c plan.Credential) bool { return c.Metered })
	r.StartedAt = ended.StartedAt
	if !r.StartedAt.IsZero() {
		r.Duration = ended.EndedAt.Sub(r.StartedAt)
	}

	if ended.Labels[LabelVerification] != "" {
		err := r.readVerdict(dir, trust, &finding, log)
		return finding, err
	}
	r.Status, r.Message = statusOf(*ended, log), ended.Explanation()
	if r.Status == Errored && log.fault != "" {
		r.Message = log.fault
	}
	if verdict := ended.Verifier; verdict != nil && r.Status != Errored {
		r.Score, r.Flags = verdict.Score, verdict.FlagKinds()
	}
	return finding, nil
}

// statusOf says whether a trial passed, and if it did not, whose doing that was.
func statusOf(ended record.Result, log logDigest) Status {
	verdict := ended.Verifier
	switch {
	case ended.Crashed:
		return Failed
	// A kill that follows no limit or tripwire came from outside, as when a node shuts down.
	case trial.IsFault(ended), ended.Outcome == record.Killed && !log.hitLimit:
		return Errored
	// So did a stop that came once the command had ended, and cut its verifier short.
	case verdict != nil && verdict.Status == summary.Skipped && ended.Outcome != record.Killed:
		return Errored
	case ended.DiskErrno() != "":
		return Errored
	case verdict != nil && verdict.Clean(), ended.Plan.Verifier == nil && ended.Outcome == record.Exited && ended.Status() == 0:
		return Passed
	case verdict != nil && verdict.Status == summary.Passed:
		return Flagged
	case verdict != nil && verdict.Status == summary.Unverified, log.fault != "":
		return Errored
	}
	return Failed
}

// ReadResults visits the results in a batch's directory, and returns how many bytes
// they take. It ignores a last line that is cut off.
func ReadResults(dir string, visit func(Result) error) (size int64, err error) {
	file, err := os.Open(filepath.Join(dir, ResultsFile))
	if err != nil {
		return 0, err
	}
	defer file.Close()
	lines := bufio.NewReaderSize(file, 4*int(maxTask))
	for n := 1; ; n++ {
		line, err := lines.ReadSlice('\n')
		if errors.Is(err, io.EOF) {
			return size, nil
		}
		var r Result
		if err == nil {
			err = versioned.Decode(line, version, &r)
		}
		if errors.Is(err, versioned.ErrNewer) {
			return size, fmt.Errorf("%s:%d: %w", file.Name(), n, err)
		}
		if err != nil {
			return size, fmt.Errorf("%s:%d: this is not a result: %w; remove the line, and its trial will run again", file.Name(), n, err)
		}
		if err := visit(r); err != nil {
			return size, fmt.Errorf("%s:%d: %w", file.Name(), n, err)
		}
		size += int64(len(line))
	}
}
