package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/app/report/compare"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

func auditCommand() *cobra.Command {
	return group("audit", "Read and check records", showCommand(), auditVerifyCommand(), auditDiffCommand())
}

func auditVerifyCommand() *cobra.Command {
	var keys keyFlag
	cmd := &cobra.Command{
		Use:   "verify RECORD",
		Short: "Check a record's hash chain and seal; exit 0 if it is intact and 1 if not",
		Long:  "Say whether a record is intact (status 0), or unsealed or tampered with (status 1).\n\n" + recordHelp,
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			found, expected, err := keys.open(cmd.Context(), args[0], true)
			if err != nil {
				return err
			}
			finding, err := found.Inspect(expected, func(record.Event) {})
			if err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			fmt.Fprintln(cmd.OutOrStdout(), printable.Lines(finding.String()))
			if finding.Condition != record.Intact {
				return exitStatus(exitNo)
			}
			return nil
		},
	}
	keys.declare(cmd.Flags())
	return cmd
}

func auditDiffCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "diff RECORD RECORD",
		Short: "Show where two runs diverge; exit 0 if they do not and 1 if they do",
		Long: `List what only the first run did (-) and what only the second did (+). Process IDs,
times, sizes, the order of events and the random names of temporary files are ignored.

` + recordHelp,
		Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			var runs [2]*compare.Run
			for i, name := range args {
				runs[i] = compare.NewRun(name)
				finding, err := readRecord(cmd.Context(), name, runs[i].Add)
				if err != nil {
					return err
				}
				runs[i].Result = finding.Result
			}
			text, differ := compare.Diff(runs[0], runs[1])
			if _, err := fmt.Fprint(cmd.OutOrStdout(), text); err != nil || !differ {
				return err
			}
			return exitStatus(exitNo)
		},
	}
}
