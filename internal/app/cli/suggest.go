package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/policy/suggest"
)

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
