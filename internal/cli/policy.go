package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/record"
	"github.com/paddock-sandbox/paddock/policy"
)

func policyCommand() *cobra.Command {
	suggest := &cobra.Command{
		Use:   "suggest RECORD_DIR...",
		Short: "Print the egress block that some runs needed",
		Long: `Print an egress block that allows every host that the recorded runs tried to reach,
whether or not they were let through. Read it before you use it: the workload chose these.`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, dirs []string) error {
			var needed []policy.Endpoint
			for _, dir := range dirs {
				_, err := record.Read(dir, func(e record.Event) {
					if e.Type == record.TypeNet {
						needed = append(needed, policy.Endpoint{Host: policy.Host(e.Host), Port: e.Port})
					}
				})
				if err != nil {
					return err
				}
			}
			_, err := fmt.Fprint(cmd.OutOrStdout(), policy.Suggest(needed))
			return err
		},
	}
	return group("policy", "Work with policies", suggest)
}
