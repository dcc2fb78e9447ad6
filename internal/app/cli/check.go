package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/admit"
	"github.com/paddock-sandbox/paddock/internal/app/admit/jobspec"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy"
)

func checkCommand() *cobra.Command {
	var (
		jobs       jobFlags
		policyPath string
		asJSON     bool
	)
	cmd := &cobra.Command{
		Use:   "check [--policy FILE] JOBFILE...",
		Short: "Check Nomad jobs against a policy, with no cluster",
		Long: `Check HCL or JSON job files as the admission proxy would. With no policy, they are held to the
rules of a node that has none.

Exits 0 if every job is admitted, 1 if one is refused, and 2 if a file cannot be read.`,
		RunE: func(cmd *cobra.Command, paths []string) error {
			if len(paths) == 0 {
				return errors.New("name at least one job file: paddock policy check [--policy FILE] JOBFILE")
			}
			report := checkJobs(policyPath, paths, &jobs)
			switch {
			case asJSON:
				data, err := json.Marshal(report)
				if err != nil {
					return err
				}
				fmt.Fprintf(cmd.OutOrStdout(), "%s\n", printable.JSON(data))
			case report.Error != "":
				say(report.Error)
			default:
				report.print(cmd.OutOrStdout())
			}
			if report.status != 0 {
				return report.status
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&policyPath, "policy", "", "the nodes' policy `FILE` or directory")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	jobs.register(cmd.Flags())
	return cmd
}

type checkReport struct {
	PolicyHash string `json:"policy_hash,omitempty"`
	// Error says why the policy cannot be read.
	Error string     `json:"error,omitempty"`
	Jobs  []jobCheck `json:"jobs"`

	status exitStatus
}

type jobCheck struct {
	File      string       `json:"file"`
	Verdict   string       `json:"verdict"`
	Namespace string       `json:"namespace,omitempty"`
	Job       string       `json:"job,omitempty"`
	Problems  []diagnostic `json:"problems"`
	Warnings  []diagnostic `json:"warnings"`

	sandboxes int
}

// A diagnostic has no position if it is about the whole file, and only a message
// if the file cannot be read.
type diagnostic struct {
	*jobspec.Position
	admit.Finding
}

func checkJobs(policyPath string, paths []string, jobs *jobFlags) checkReport {
	report := checkReport{Jobs: []jobCheck{}}
	rules, err := policy.Load(policyPath)
	if err != nil {
		report.Error, report.status = err.Error(), exitError
		return report
	}
	report.PolicyHash = rules.Hash()
	for _, path := range paths {
		check := jobCheck{File: path, Verdict: "admitted", Warnings: []diagnostic{}}
		if file, err := jobs.load(path); err != nil {
			check.Verdict, check.Problems, report.status = "unreadable", mistakes(err), exitError
		} else if check.judge(rules, file); len(check.Problems) > 0 {
			check.Verdict, report.status = "refused", max(report.status, exitNo)
		}
		report.Jobs = append(report.Jobs, check)
	}
	return report
}

func (c *jobCheck) judge(rules *policy.Policy, file *jobspec.File) {
	verdict := admit.Judge(rules, file.Job)
	c.Namespace, c.Job, c.sandboxes = verdict.Namespace, verdict.Job, len(verdict.Tasks)
	c.Problems, c.Warnings = locate(file, verdict.Problems), locate(file, verdict.Warnings)
}

// locate returns findings with their positions, in the order of the file.
func locate(file *jobspec.File, findings []admit.Finding) []diagnostic {
	all := []diagnostic{}
	for _, f := range findings {
		all = append(all, diagnostic{new(file.Locate(f.Path)), f})
	}
	slices.SortStableFunc(all, func(a, b diagnostic) int { return a.Line - b.Line })
	return all
}

func mistakes(err error) (all []diagnostic) {
	errs, ok := errors.AsType[jobspec.Errors](err)
	if !ok {
		return []diagnostic{{Finding: admit.Finding{Message: err.Error()}}}
	}
	for _, e := range errs {
		all = append(all, diagnostic{&e.Position, admit.Finding{Message: e.Message}})
	}
	return all
}

func (r checkReport) print(out io.Writer) {
	for _, c := range r.Jobs {
		for _, d := range c.Problems {
			fmt.Fprintln(out, d.text(""))
		}
		for _, d := range c.Warnings {
			fmt.Fprintln(out, d.text("warning: "))
		}
		verdict := c.Verdict
		if len(c.Problems) == 0 && c.sandboxes == 0 {
			verdict += `, though no task has driver = "paddock"`
		}
		fmt.Fprintf(out, "%s: %s\n", printable.String(c.File), verdict)
	}
}

func (d diagnostic) text(prefix string) string {
	if d.Position == nil {
		return printable.String(d.Message)
	}
	return d.Annotate(prefix + d.String())
}
