package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

func gcCommand() *cobra.Command {
	var (
		host   sandbox.Host
		config node.CacheConfig
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Remove abandoned sandboxes, and trim the caches",
		Long: `Remove abandoned sandboxes. Remove from the caches what has not been used for a while,
and then the least recently used until each is within its limit.

Named snapshots, volumes and whatever a sandbox is using stay.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if host.Caches, err = config.Parse(); err != nil {
				return err
			}
			swept, sweepErr := host.Sweep(cmd.Context())
			c, collectErr := node.Collect(cmd.Context(), host)
			if asJSON {
				err = printJSON(cmd.OutOrStdout(), struct {
					Sandboxes int `json:"sandboxes"`
					node.Collected
				}{swept, c})
			} else {
				fmt.Fprintf(cmd.OutOrStdout(), "removed %d sandboxes and %d layers, %d cached snapshots, %d boot files and %d records (%s)\n",
					swept, c.Layers, c.Snapshots, c.BootFiles, c.Records, c.Size)
			}
			return errors.Join(sweepErr, collectErr, err)
		},
	}
	flags, defaults := cmd.Flags(), sandbox.Caches{}.OrDefaults()
	stateDirFlag(flags, &host)
	flags.StringVar(&config.UnusedFor, "unused-for", "7d", "remove what no task has started from for `DURATION`")
	flags.StringVar(&config.Images, "max-images", defaults.Images.String(), "keep at most `SIZE` of image layers")
	flags.StringVar(&config.Snapshots, "max-snapshots", defaults.Snapshots.String(), "keep at most `SIZE` of set-ups, booted guests and fork points")
	flags.StringVar(&config.Boot, "max-boot", defaults.Boot.String(), "keep at most `SIZE` of kernels and guest agents")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}
