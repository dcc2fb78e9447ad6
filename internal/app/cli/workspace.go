package cli

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func diffCommand() *cobra.Command {
	var o operatorOptions
	cmd := &cobra.Command{
		Use:   "diff SANDBOX",
		Short: "Print the changes so far in a running sandbox's workspace, as a patch",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return o.useOrEvidence(cmd.Context(), args[0], func(box *client.Sandbox) error {
				var text bytes.Buffer // so that a failure prints no part of a patch
				changes, err := box.Diff(cmd.Context(), &text)
				if err != nil {
					return err
				}
				if _, err := text.WriteTo(asText(os.Stdout)); err != nil || changes.Omitted == nil {
					return err
				}
				for _, omission := range changes.Omitted {
					say(fmt.Sprintf("the patch lacks %s: %s", omission.What, omission.Reason))
				}
				return exitStatus(exitNo)
			})
		},
	}
	o.declare(cmd.Flags())
	return cmd
}

func verifyCommand() *cobra.Command {
	var (
		o      clientOptions
		spec   plan.VerifierSpec
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "verify SANDBOX [-- COMMAND [ARG]...]",
		Short: "Judge a running sandbox's changes in a fresh one; exit 0 for a clean pass, and 1 otherwise",
		Long: `Run the sandbox's verifier, or COMMAND, in a fresh sandbox on the baseline plus the changes
so far. What it prints goes to standard error, and the verdict to standard output.
To check a record's seal, use "paddock audit verify".`,
		Example: "  paddock verify --file tests/hidden my-agent -- pytest tests/hidden",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var verifier *plan.VerifierSpec
			if len(args) > 1 {
				inline, err := client.ReadVerifierFiles(spec.Files)
				if err != nil {
					return fmt.Errorf("--file %w", err)
				}
				verifier = &plan.VerifierSpec{
					Command: args[1], Args: args[2:], Timeout: spec.Timeout, Inline: inline,
					MayChange: spec.MayChange, Protect: spec.Protect, Grader: spec.Grader,
				}
			} else if !reflect.ValueOf(spec).IsZero() {
				return errors.New("--file, --timeout, --may-change, --protect and --grader go with a command: add it after --")
			}
			return o.use(cmd.Context(), args[0], func(box *client.Sandbox) error {
				verdict, err := box.Verify(cmd.Context(), verifier, asText(os.Stderr))
				if err != nil {
					return err
				}
				return printVerdict(cmd.OutOrStdout(), verdict, asJSON)
			})
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVar(&spec.Files, "file", nil, "give COMMAND the text file or directory `SOURCE[:DESTINATION]`")
	flags.StringVar(&spec.Timeout, "timeout", "", "limit COMMAND to `DURATION` (default: the task's timeout)")
	flags.StringArrayVar(&spec.MayChange, "may-change", nil, "keep the changes to the tests and harness files that match `GLOB`")
	flags.StringArrayVar(&spec.Protect, "protect", nil, "undo the changes to the files that match `GLOB`, as for tests")
	flags.StringVar(&spec.Grader, "grader", "", "decide the verdict with the shell `SCRIPT`, from COMMAND's output")
	flags.BoolVar(&asJSON, "json", false, "print the verdict as JSON")
	o.declare(flags)
	return cmd
}

func printVerdict(out io.Writer, verdict summary.Verdict, asJSON bool) (err error) {
	if asJSON {
		err = printJSON(out, verdict)
	} else {
		_, err = fmt.Fprintln(out, printable.String(verdict.String()))
		for _, line := range verdict.Details() {
			say(printable.String(line))
		}
	}
	switch {
	case err != nil || verdict.Clean():
		return err
	case verdict.Status == summary.Failed || verdict.Status == summary.Passed:
		return exitStatus(exitNo)
	}
	return exitStatus(exitError)
}

// summarizeChanges says what a run changed in its workspace, and what git's rules left out.
func summarizeChanges(w summary.Changes, recordDir string) {
	const maxNamed = 5
	counts := fmt.Sprintf("files changed: %d, flagged: %d", w.Changed, w.Flagged)
	if w.History != nil {
		counts += fmt.Sprintf(", commits: %d, refs: %d", w.Commits, len(w.Refs))
	}
	if w.Changed > 0 || w.History != nil {
		say(fmt.Sprintf("%s; to review them, run `paddock apply %s`", counts, printable.Word(recordDir)))
	}
	var dirs []string
	for _, ignored := range w.Ignored[:min(len(w.Ignored), maxNamed)] {
		dirs = append(dirs, fmt.Sprintf("%d in %s/", ignored.Files, ignored.Dir))
	}
	if len(w.Ignored) > maxNamed {
		dirs = append(dirs, "and more that result.json lists")
	}
	if dirs != nil {
		say("new files that git ignores are not in the patch: " + strings.Join(dirs, ", "))
	}
}
