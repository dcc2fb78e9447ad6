package cli

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/admit/dryrun"
	"github.com/paddock-sandbox/paddock/internal/app/admit/jobspec"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/suggest"
)

func policyCommand() *cobra.Command {
	return group("policy", "Work with policies", checkCommand(), explainCommand(), testCommand(), suggestCommand())
}

func suggestCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "suggest RECORD...",
		Short: "Print the egress block that some runs needed",
		Long: `Print an egress block that allows each host that the recorded runs reached, or were
refused only because the allow list lacked it. Other denials are listed in comments.
Read the block before you use it: the workload chose these hosts.`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, names []string) error {
			s := suggest.NewEgress()
			for _, name := range names {
				if _, err := readRecord(cmd.Context(), name, s.Add); err != nil {
					return err
				}
			}
			_, err := fmt.Fprint(cmd.OutOrStdout(), s)
			return err
		},
	}
}

func testCommand() *cobra.Command {
	var policyPath string
	cmd := &cobra.Command{
		Use:   "test --policy PATH CASEFILE...",
		Short: "Check that a policy gives the verdicts that you expect",
		Long: `Check that a policy admits and refuses the jobs, and allows and denies the URLs, that files
of case blocks expect it to. Nothing is sent, and no name is resolved.

Exits 0 if every case passes, 1 if one fails, and 2 if a file cannot be read.`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, files []string) error {
			rules, err := policy.Load(policyPath)
			if err != nil {
				return err
			}
			var all []dryrun.Result
			for _, file := range files {
				results, err := dryrun.RunCases(rules, file)
				if err != nil {
					return err
				}
				all = append(all, results...)
			}
			return showResults(cmd.OutOrStdout(), all)
		},
	}
	cmd.Flags().StringVar(&policyPath, "policy", "", "test the policy at `PATH`, a file or a directory")
	_ = cmd.MarkFlagRequired("policy") // fails only for a flag that does not exist
	return cmd
}

func showResults(out io.Writer, results []dryrun.Result) error {
	const indent = "      "
	failed := 0
	for _, r := range results {
		if len(r.Failures) == 0 {
			fmt.Fprintln(out, "ok   ", printable.String(r.Name))
			continue
		}
		failed++
		fmt.Fprintln(out, "FAIL ", printable.String(r.Name))
		fmt.Fprintln(out, indent+strings.ReplaceAll(printable.Lines(strings.Join(r.Failures, "\n")), "\n", "\n"+indent))
	}
	fmt.Fprintf(out, "%d passed, %d failed\n", len(results)-failed, failed)
	if failed > 0 {
		return exitStatus(exitNo)
	}
	return nil
}

// jobFlags read a job file as the same flags of `nomad job run` do.
type jobFlags struct {
	variables jobspec.Variables
	namespace string
}

func (j *jobFlags) declare(flags *pflag.FlagSet) {
	flags.StringArrayVar(&j.variables.Assignments, "var", nil, "set a job's variable: `NAME=VALUE`")
	flags.StringArrayVar(&j.variables.Files, "var-file", nil, "read a job's variables from `FILE`")
	flags.StringVar(&j.namespace, "namespace", "", "the namespace `NAME` of a job that names none (default: $NOMAD_NAMESPACE, or default)")
}

func (j *jobFlags) load(path string) (*jobspec.File, error) {
	j.variables.Environ = os.Environ()
	file, err := jobspec.Load(path, j.variables)
	if err == nil && file.Job.Namespace == nil {
		file.Job.Namespace = new(cmp.Or(j.namespace, os.Getenv("NOMAD_NAMESPACE")))
	}
	return file, err
}

// withNomadSpelling lets the policy commands take jobFlags with one dash, as nomad does.
func withNomadSpelling(args []string) []string {
	if len(args) == 0 || args[0] != "policy" {
		return args
	}
	args = slices.Clone(args)
	for i, arg := range args {
		switch name, _, _ := strings.Cut(arg, "="); name {
		case "--":
			return args
		case "-var", "-var-file", "-namespace":
			args[i] = "-" + arg
		}
	}
	return args
}
