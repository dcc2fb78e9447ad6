package dryrun

import (
	"errors"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/app/admit"
	"github.com/paddock-sandbox/paddock/internal/app/admit/jobspec"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy"
)

// The verdicts on a job file.
const (
	Admitted   = "admitted"
	Refused    = "refused"
	Unreadable = "unreadable"
)

// A JobCheck is the verdict on one job file, with its reasons.
type JobCheck struct {
	File      string       `json:"file"`
	Verdict   string       `json:"verdict"`
	Namespace string       `json:"namespace,omitempty"`
	Job       string       `json:"job,omitempty"`
	Problems  []Diagnostic `json:"problems"`
	Warnings  []Diagnostic `json:"warnings"`
	// Sandboxes counts the tasks on Paddock's driver.
	Sandboxes int `json:"-"`
}

// A Diagnostic is a finding with its position, which is nil if the file cannot be opened.
type Diagnostic struct {
	*jobspec.Position
	admit.Finding
}

// Text returns the diagnostic in a form that is safe to print, with a prefix on its message.
func (d Diagnostic) Text(prefix string) string {
	if d.Position == nil {
		return printable.String(d.Message)
	}
	return d.Annotate(prefix + d.String())
}

// CheckJob loads a job file, and judges it as the admission proxy would.
func CheckJob(rules *policy.Policy, path string, load func(string) (*jobspec.File, error)) JobCheck {
	file, err := load(path)
	if err != nil {
		return JobCheck{File: path, Verdict: Unreadable, Problems: diagnosticsOf(err), Warnings: []Diagnostic{}}
	}
	verdict := admit.Judge(rules, file.Job)
	check := JobCheck{
		File: path, Verdict: Admitted, Namespace: verdict.Namespace, Job: verdict.Job, Sandboxes: len(verdict.Tasks),
		Problems: locate(file, verdict.Problems), Warnings: locate(file, verdict.Warnings),
	}
	if len(check.Problems) > 0 {
		check.Verdict = Refused
	}
	return check
}

// locate returns findings with their positions, in the order of the file.
func locate(file *jobspec.File, findings []admit.Finding) []Diagnostic {
	all := []Diagnostic{}
	for _, f := range findings {
		all = append(all, Diagnostic{new(file.Locate(f.Path)), f})
	}
	slices.SortStableFunc(all, func(a, b Diagnostic) int { return a.Line - b.Line })
	return all
}

func diagnosticsOf(err error) (all []Diagnostic) {
	errs, ok := errors.AsType[jobspec.Errors](err)
	if !ok {
		return []Diagnostic{{Finding: admit.Finding{Message: err.Error()}}}
	}
	for _, e := range errs {
		all = append(all, Diagnostic{&e.Position, admit.Finding{Message: e.Message}})
	}
	return all
}
