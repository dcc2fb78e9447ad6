package cli

import "github.com/spf13/cobra"

func policyCommand() *cobra.Command {
	return group("policy", "Work with policies", checkCommand(), explainCommand(), casesCommand(), suggestCommand())
}
