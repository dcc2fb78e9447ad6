package batch

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// Where a Harbor task's tests ran.
const (
	// Shared means that some ran in the agent's own sandbox, where it could have rigged them.
	Shared   = "shared"
	Separate = "separate"
)

// The labels of the sandboxes of a Harbor task's trial. No workload can set one, and the record's seal covers them.
const (
	// LabelVerification is [Shared] or [Separate].
	LabelVerification = "harbor.verification"
	// LabelImage is the ID of the built image, and LabelNode the name of the node.
	LabelImage = "harbor.image"
	LabelNode  = "harbor.node"
	// LabelImages is a JSON array of [ImageUse].
	LabelImages = "harbor.images"
	// LabelExposed is set before the agent or its work enters the sandbox.
	LabelExposed = "harbor.exposed"
	// LabelVerdict holds a [Verdict], in the trial's last sandbox.
	LabelVerdict = "harbor.verdict"
	// LabelJudgedAs says that the verdict is in the record of a separate verifier, whose LabelJudges has the same value.
	LabelJudgedAs = "harbor.judged_as"
	LabelJudges   = "harbor.judges"
)

// A Verdict is what came of a trial of a Harbor task.
type Verdict struct {
	Rewards map[string]float64 `json:"rewards,omitempty"`
	// Steps counts the agent's turns, and AgentExit is the status of the last.
	Steps     int `json:"steps"`
	AgentExit int `json:"agent_exit"`
	// NeedsModel says that the agent is a preset's, which does nothing until a model tells it to.
	NeedsModel bool `json:"needs_model,omitempty"`
	// CutShort says that a low reward kept later steps from running.
	CutShort bool `json:"cut_short,omitempty"`
	// Failure is how the agent's work kept a step from being judged, and Fault how anything else did.
	Failure string   `json:"failure,omitempty"`
	Fault   string   `json:"fault,omitempty"`
	Notes   []string `json:"notes,omitempty"`
}

// Note adds a remark, unless there are many.
func (v *Verdict) Note(format string, args ...any) {
	const maxNotes = 10
	if len(v.Notes) < maxNotes {
		v.Notes = append(v.Notes, fmt.Sprintf("%.500s", fmt.Sprintf(format, args...)))
	}
}

// String returns the value of [LabelVerdict].
func (v *Verdict) String() string { return strings.TrimSpace(string(encode(v))) }

// score returns the reward named "reward", or else the mean, and whether that one, or else each, is full.
func (v *Verdict) score() (score float64, isFull bool) {
	if reward, ok := v.Rewards["reward"]; ok {
		return reward, reward >= 1
	}
	values := slices.Sorted(maps.Values(v.Rewards))
	for _, value := range values {
		score += value / float64(len(values))
	}
	return score, len(values) > 0 && values[0] >= 1
}

// EndedFromInside reports whether the agent or its work brought down a sandbox of a Harbor task. The sandbox's
// own timeout is never that, since it leaves room for every phase.
func EndedFromInside(ended record.Result) bool {
	return ended.Labels[LabelExposed] != "" && (ended.Crashed || slices.Contains([]record.Outcome{record.OOM, record.CPUTime, record.OutputLimit}, ended.Outcome))
}

// verifierRecords returns the names in dir of the records of a trial's separate verifiers. One that has the verdict comes last.
func verifierRecords(dir string, agents record.Result) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() && strings.HasPrefix(entry.Name(), record.VerifierDir+"-") {
			names = append(names, entry.Name())
		}
	}
	if agents.Labels[LabelJudgedAs] != "" {
		names = append(names, record.VerifierDir)
	}
	return names, err
}

// addImages adds those that one of a trial's sandboxes used.
func (r *Result) addImages(ended record.Result) error {
	var uses []ImageUse
	if err := json.Unmarshal([]byte(cmp.Or(ended.Labels[LabelImages], "[]")), &uses); err != nil {
		return fmt.Errorf("read the sandbox's images: %w", err)
	}
	r.Images = SortedImages(append(r.Images, uses...))
	return nil
}

// readVerdict completes the result of a Harbor task's trial, whose agent's record is at dir. That is
// unverified if a verifier's is.
func (r *Result) readVerdict(dir string, trust record.Trust, agents *record.Finding, log logDigest) error {
	ended := *agents.Result
	r.Verification, r.BaselineDigest, r.Node = ended.Labels[LabelVerification], ended.Labels[LabelImage], ended.Labels[LabelNode]
	usedTokens := slices.ContainsFunc(ended.Models, func(m summary.ModelTotal) bool { return m.InputTokens+m.OutputTokens > 0 }) || log.tokens.Total() > 0
	verifiers, err := verifierRecords(dir, ended)
	if err != nil {
		return err
	}
	if err := r.addImages(ended); err != nil {
		return err
	}
	judgedAs, agentHitLimit := ended.Labels[LabelJudgedAs], log.hitLimit
	for _, name := range verifiers {
		finding, err := r.addRecord(filepath.Join(dir, name), trust, &log)
		if err != nil {
			return fmt.Errorf("the verifier's record: %w", err)
		}
		if err := r.addImages(*finding.Result); err != nil {
			return err
		}
		if finding.Condition == record.Unverified {
			agents.Condition, agents.Reason = finding.Condition, finding.Reason
		}
		if name != record.VerifierDir {
			log.hitLimit = agentHitLimit
			continue
		}
		ended = *finding.Result
		if ended.Labels[LabelJudges] != judgedAs {
			return errors.New("the verifier's record is of another trial")
		}
		r.Duration = ended.EndedAt.Sub(r.StartedAt)
	}

	var v Verdict
	text := ended.Labels[LabelVerdict]
	if err := json.Unmarshal([]byte(cmp.Or(text, "{}")), &v); err != nil {
		return fmt.Errorf("read the verdict: %w", err)
	}
	if text == "" || v.Fault != "" && EndedFromInside(ended) {
		r.Status, r.Outcome, r.ExitCode = Errored, ended.Outcome, ended.ExitCode
		r.Message = "the sandbox ended before the trial did: " + cmp.Or(ended.Explanation(), "it was stopped")
		if EndedFromInside(ended) || ended.Labels[LabelExposed] != "" && ended.Outcome == record.Killed && log.hitLimit {
			r.Status = Failed
		}
		return nil
	}
	score, isFull := v.score()
	remarks := append([]string{v.Failure}, v.Notes...)
	r.Outcome, r.ExitCode = record.Exited, v.AgentExit
	switch {
	case v.Fault != "":
		r.Status, remarks = Errored, []string{v.Fault}
	case isFull && v.Failure == "" && !v.CutShort:
		r.Status = Passed
	case log.fault != "":
		r.Status, remarks = Errored, []string{log.fault}
	case v.NeedsModel && v.AgentExit != 0 && r.metered && !usedTokens:
		r.Status, remarks = Errored, []string{fmt.Sprintf("the agent exited with %d before its model had answered: see its logs", v.AgentExit)}
	default:
		r.Status = Failed
	}
	r.Message = printable.String(strings.Join(slices.DeleteFunc(remarks, func(remark string) bool { return remark == "" }), "; "))
	if r.Status != Errored && len(v.Rewards) > 0 {
		r.Rewards = v.Rewards
		if v.Failure == "" { // Harbor's mean leaves out a step that the agent broke
			r.Score = &score
		}
	}
	return nil
}
