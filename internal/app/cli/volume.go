package cli

import (
	"errors"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/volume"
)

func volumeCommand() *cobra.Command {
	return group("volume", "Manage this machine's named volumes", volumeListCommand(), volumeRemoveCommand())
}

func volumeListCommand() *cobra.Command {
	var (
		host      sandbox.Host
		namespace string
		asJSON    bool
	)
	cmd := &cobra.Command{
		Use: "ls", Aliases: []string{"list"}, Short: "List volumes", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			volumes, err := host.Volumes().List(cmd.Context())
			volumes = slices.DeleteFunc(volumes, func(v volume.Info) bool { return namespace != "" && v.Namespace != namespace })
			if asJSON {
				return errors.Join(err, printJSON(cmd.OutOrStdout(), append([]volume.Info{}, volumes...)))
			}
			var rows [][]any
			for _, v := range volumes {
				user, usableBy := "-", "any isolation"
				if v.InUse {
					user = v.Sandbox
				}
				if v.WrittenByVM {
					usableBy = "VMs"
				}
				rows = append(rows, []any{v.Namespace, v.Name, v.Size, usableBy, user, v.UsedAt.Local().Format(time.DateTime)})
			}
			return errors.Join(err, printRows(cmd.OutOrStdout(), "NAMESPACE\tNAME\tSIZE\tFOR\tIN USE BY\tLAST MOUNTED", rows))
		},
	}
	stateDirFlag(cmd.Flags(), &host)
	cmd.Flags().StringVar(&namespace, "namespace", "", "list only the namespace `NAME`")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func volumeRemoveCommand() *cobra.Command {
	var (
		host      sandbox.Host
		namespace string
	)
	cmd := &cobra.Command{
		Use: "rm NAME...", Aliases: []string{"remove"}, Short: "Delete volumes and all that is in them", Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, names []string) (err error) {
			for _, name := range names {
				err = errors.Join(err, host.Volumes().Remove(cmd.Context(), namespace, name))
			}
			return err
		},
	}
	stateDirFlag(cmd.Flags(), &host)
	cmd.Flags().StringVar(&namespace, "namespace", "default", "look in the namespace `NAME`")
	return cmd
}
