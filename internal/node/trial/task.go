// Package trial is what `paddock batch` and its workers have in common: a task, one run of
// it, and the protocol between the two. It starts nothing, so that a batch can be sent to
// Nomad from any system. Package worker runs trials.
package trial

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strconv"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Task is a line of a task file. What it leaves out is as the batch has it.
type Task struct {
	ID      string            `json:"id"`
	Command []string          `json:"command,omitempty"`
	Env     map[string]string `json:"env,omitempty"`
	// Files maps paths, absolute or in the working directory, to their content.
	Files  map[string]string `json:"files,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`

	Image     string             `json:"image,omitempty"`
	Snapshot  string             `json:"snapshot,omitempty"`
	Workspace *plan.Workspace    `json:"workspace,omitempty"`
	Inputs    []plan.Input       `json:"inputs,omitempty"`
	Verifier  *plan.VerifierSpec `json:"verifier,omitempty"`
	Limits    Limits             `json:"limits,omitzero"`
	AsOf      string             `json:"as_of,omitempty"`
	// Harbor is the directory of a task in Harbor's format, which no worker runs.
	Harbor string `json:"harbor,omitempty"`

	// File is the task file, if it is one of this machine's. No workspace may show it.
	File string `json:"-"`
}

// Limits are a job's, with its resources.
type Limits struct {
	Timeout string  `json:"timeout,omitempty"`
	CPUTime string  `json:"cpu_time,omitempty"`
	Disk    string  `json:"disk,omitempty"`
	Output  string  `json:"output,omitempty"`
	Pids    int     `json:"pids,omitempty"`
	Memory  string  `json:"memory,omitempty"`
	CPUs    float64 `json:"cpus,omitempty"`
}

// Apply returns the batch's request as the task changes it. That never reaches the
// isolation, the allowed hosts or the credentials.
func (t Task) Apply(req policy.Request) (_ policy.Request, err error) {
	spec := &req.Spec
	if t.Image != "" || t.Snapshot != "" {
		spec.Image, spec.Snapshot = t.Image, t.Snapshot
	}
	if len(t.Command) > 0 {
		spec.Command, spec.Args = t.Command[0], t.Command[1:]
	}
	if t.Inputs != nil {
		spec.Inputs = t.Inputs
	}
	spec.Workspace, spec.Verifier = cmp.Or(t.Workspace, spec.Workspace), cmp.Or(t.Verifier, spec.Verifier)
	req.Env = merged(req.Env, t.Env)
	if t.AsOf != "" {
		egress := *cmp.Or(spec.Egress, new(policy.EgressSpec))
		egress.AsOf, spec.Egress = t.AsOf, &egress
	}

	limits := *cmp.Or(spec.Limits, new(policy.LimitsSpec))
	limits.Timeout = cmp.Or(t.Limits.Timeout, limits.Timeout)
	limits.CPUTime = cmp.Or(t.Limits.CPUTime, limits.CPUTime)
	limits.Disk = cmp.Or(t.Limits.Disk, limits.Disk)
	limits.Output = cmp.Or(t.Limits.Output, limits.Output)
	limits.Pids = cmp.Or(t.Limits.Pids, limits.Pids)
	spec.Limits, req.CPUs = &limits, cmp.Or(t.Limits.CPUs, req.CPUs)
	if t.Limits.Memory != "" {
		req.Memory, err = plan.ParseSize(t.Limits.Memory)
		if err != nil {
			return req, fmt.Errorf("limits.memory: %w", err)
		}
		if req.Memory == 0 { // which the policy would take for its default
			return req, errors.New("limits.memory must be more than zero")
		}
	}
	return req, nil
}

// A Trial is one run of a task.
type Trial struct {
	Task Task `json:"task"`
	// Env has the batch's variables, which the task's override.
	Env map[string]string `json:"env,omitempty"`
	// Batch is an ID, and Number counts the task's repeats from 1.
	Batch  string `json:"batch"`
	Number int    `json:"number"`
	Seed   uint32 `json:"seed"`
	// MaxTokens is the limit of the whole batch, and UsedTokens what its results add up to.
	MaxTokens  int `json:"max_tokens,omitempty"`
	UsedTokens int `json:"used_tokens,omitempty"`
	// BudgetSecret is that of the batch's [plan.BatchClaim].
	BudgetSecret string `json:"budget_secret,omitempty"`
	Pin          Pin    `json:"pin,omitzero"`
}

// Claim returns the trial's claim to its batch's budget.
func (t Trial) Claim() plan.BatchClaim {
	return plan.BatchClaim{ID: t.Batch, MaxTokens: t.MaxTokens, Used: t.UsedTokens, Secret: t.BudgetSecret}
}

// A Pin is what a batch's earlier trials started from, which a later one must start from too.
type Pin struct {
	// Digest is that of the image or snapshot, and Commit that of a fetched repository.
	Digest string `json:"digest,omitempty"`
	Commit string `json:"commit,omitempty"`
	// Mounts has the digests of the mounted images, in their order.
	Mounts []string `json:"mounts,omitempty"`
}

// RequestOn returns the trial's request, given that of the worker that runs it. It fails if
// the trial needs more CPU or memory than Nomad has set aside for the worker.
func (t Trial) RequestOn(worker policy.Request) (policy.Request, error) {
	worker.Env = merged(worker.Env, t.Env)
	req, err := t.Task.Apply(worker)
	switch {
	case err != nil:
		return req, err
	case req.Memory > worker.Memory:
		return req, fmt.Errorf("limits.memory: %s is more than the %s that a worker has: raise --memory", req.Memory, worker.Memory)
	case req.CPUs > worker.CPUs:
		return req, fmt.Errorf("limits.cpus: %g is more than the %.3g that a worker has: raise --cpus", req.CPUs, worker.CPUs)
	}
	return req, nil
}

// Vars returns the variables that tell the command which trial it is.
func (t Trial) Vars() map[string]string {
	return map[string]string{"PADDOCK_TASK": t.Task.ID, "PADDOCK_TRIAL": strconv.Itoa(t.Number), "PADDOCK_SEED": fmt.Sprint(t.Seed)}
}

// The labels of a trial's sandbox and record. The task's own come after LabelPrefix,
// where they cannot pass for a node's.
const (
	LabelNamespace = "batch."

	LabelBatch  = LabelNamespace + "id"
	LabelTask   = LabelNamespace + "task"
	LabelNumber = LabelNamespace + "trial"
	LabelSeed   = LabelNamespace + "seed"
	LabelPrefix = record.TrialPrefix
)

// Labels returns the labels of the trial's sandbox.
func (t Trial) Labels() map[string]string {
	labels := map[string]string{LabelBatch: t.Batch, LabelTask: t.Task.ID, LabelNumber: strconv.Itoa(t.Number), LabelSeed: fmt.Sprint(t.Seed)}
	for name, value := range t.Task.Labels {
		labels[LabelPrefix+name] = value
	}
	return labels
}

func merged(under, over map[string]string) map[string]string {
	all := make(map[string]string, len(under)+len(over))
	maps.Copy(all, under)
	maps.Copy(all, over)
	return all
}
