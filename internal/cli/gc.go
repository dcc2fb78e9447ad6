package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

func gcCommand() *cobra.Command {
	var (
		host      sandbox.Host
		unusedFor string
	)
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Remove abandoned sandboxes and unused image layers",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			age, err := policy.ParseDuration(unusedFor)
			if err != nil {
				return fmt.Errorf("--unused-for: %w", err)
			}
			images, err := host.Images()
			if err != nil {
				return err
			}
			swept, sweepErr := host.Sweep(cmd.Context())
			pruned, pruneErr := images.Prune(cmd.Context(), age)
			fmt.Fprintf(cmd.OutOrStdout(), "removed %d sandboxes and %d layers (%s)\n", swept, pruned.Layers, policy.Size(pruned.Bytes))
			return errors.Join(sweepErr, pruneErr)
		},
	}
	stateDirFlag(cmd.Flags(), &host)
	cmd.Flags().StringVar(&unusedFor, "unused-for", "7d", "remove the layers that no task has started from for `DURATION`")
	return cmd
}
