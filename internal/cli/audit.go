package cli

import (
	"bufio"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/printable"
	"github.com/paddock-sandbox/paddock/internal/record"
)

func auditCommand() *cobra.Command {
	show := &cobra.Command{
		Use:   "show RECORD_DIR",
		Short: "Print a record's events, one a line",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			out := bufio.NewWriter(cmd.OutOrStdout())
			var first time.Time
			_, err := record.Read(args[0], func(e record.Event) {
				if first.IsZero() {
					first = e.Time
				}
				fmt.Fprintf(out, "%8.3fs  %-5s  %-10s  %s\n", e.Time.Sub(first).Seconds(),
					printable.String(string(e.Source)), printable.String(string(e.Type)), e.Summary())
			})
			return errors.Join(out.Flush(), err)
		},
	}
	verify := &cobra.Command{
		Use:   "verify RECORD_DIR",
		Short: "Check a record's hash chain; exit 0 if it is intact and 1 if not",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			events, err := record.Verify(args[0])
			if err != nil {
				say("not intact: " + err.Error())
				return exitStatus(exitNo)
			}
			fmt.Fprintf(cmd.OutOrStdout(), "intact: %d events\n", events)
			return nil
		},
	}
	return group("audit", "Read and check records", show, verify)
}
