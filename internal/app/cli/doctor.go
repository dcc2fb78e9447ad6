package cli

import (
	"fmt"
	"io"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/node/doctor"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func doctorCommand() *cobra.Command {
	var (
		host   sandbox.Host
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this machine, and start a sandbox of each kind",
		Long:  "Check each prerequisite, start a sandbox under each isolation, and say how to fix what fails.\nThe exit status is 0 if any isolation works, and 1 if none does.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
			defer stop()
			out := cmd.OutOrStdout()
			if asJSON {
				var findings []doctor.Finding
				working := doctor.Examine(ctx, host, plan.Isolations(), func(f doctor.Finding) { findings = append(findings, f) })
				if err := printListJSON(out, findings); err != nil || len(working) > 0 {
					return err
				}
				return exitStatus(exitNo)
			}
			working := doctor.Examine(ctx, host, plan.Isolations(), func(f doctor.Finding) { printFinding(out, f) })
			if len(working) == 0 {
				fmt.Fprintln(out, "\nNo sandbox can run here yet.")
				return exitStatus(exitNo)
			}
			fmt.Fprintf(out, "\nThe strongest isolation that works here is %s.\n", working[0])
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON array")
	machineFlags(cmd.Flags(), &host)
	return cmd
}

func printFinding(out io.Writer, f doctor.Finding) {
	const columns = "%-5s %-17s %s\n"
	for i, line := range strings.Split(printable.Lines(f.Detail), "\n") {
		if i > 0 {
			f.Status, f.Subject = "", ""
		}
		fmt.Fprintf(out, columns, f.Status, f.Subject, line)
	}
}
