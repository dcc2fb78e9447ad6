package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func snapshotCommand() *cobra.Command {
	return group("snapshot", "Save sandboxes, to start others from", snapshotSaveCommand(), snapshotListCommand(), snapshotRemoveCommand())
}

func reportSaved(out io.Writer, saved control.SnapshotResponse, asJSON bool) error {
	if asJSON {
		return printJSON(out, saved)
	}
	say(fmt.Sprintf("saved snapshot %s (%s)", saved.Name, describeContent(saved.HasMemory)))
	return nil
}

func describeContent(memory bool) string {
	if memory {
		return "disk and memory"
	}
	return "disk"
}

func snapshotSaveCommand() *cobra.Command {
	var (
		options clientOptions
		request control.SnapshotRequest
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use: "save SANDBOX NAME", Short: "Save a running sandbox on its node, and let it go on", Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Name = args[1]
			if err := plan.CheckName(request.Name); err != nil {
				return err
			}
			return options.use(cmd.Context(), args[0], func(box *client.Sandbox) error {
				saved, err := box.Snapshot(cmd.Context(), request)
				if err != nil {
					return err
				}
				return reportSaved(cmd.OutOrStdout(), saved, asJSON)
			})
		},
	}
	options.declare(cmd.Flags())
	cmd.Flags().BoolVar(&request.DiskOnly, "disk-only", false, "leave out a VM's running processes")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// storeOptions are the flags of commands that act on a node's snapshots: this machine's,
// or through a sandbox those of its own node and namespace.
type storeOptions struct {
	clientOptions
	through string
}

func (o *storeOptions) declare(flags *pflag.FlagSet) {
	o.clientOptions.declare(flags)
	flags.StringVar(&o.through, "through", "", "use the node and the namespace of the running `SANDBOX`, as --nomad needs")
}

func (o *storeOptions) check() error {
	if o.nomad && o.through == "" {
		return errors.New("snapshots stay on their node: with --nomad, add --through and a sandbox that runs there")
	}
	return nil
}

func (o *storeOptions) list(ctx context.Context) (snapshots []control.SnapshotSummary, err error) {
	if o.through != "" {
		err = o.use(ctx, o.through, func(box *client.Sandbox) (err error) {
			snapshots, err = box.Snapshots(ctx)
			return err
		})
		return snapshots, err
	}
	host, err := o.host.open()
	if err != nil {
		return nil, err
	}
	if o.namespace != "" {
		return host.ListSnapshots(o.namespace)
	}
	return host.ListAllSnapshots()
}

func (o *storeOptions) remove(ctx context.Context, name string) error {
	if o.through != "" {
		return o.use(ctx, o.through, func(box *client.Sandbox) error { return box.RemoveSnapshot(ctx, name) })
	}
	c, err := o.open()
	if err != nil {
		return err
	}
	defer c.Close()
	return c.SnapshotStore().RemoveSnapshot(ctx, cmp.Or(o.namespace, "default"), name)
}

func snapshotListCommand() *cobra.Command {
	var (
		options     storeOptions
		all, asJSON bool
	)
	cmd := &cobra.Command{
		Use: "ls", Aliases: []string{"list"}, Short: "List snapshots", Args: cobra.NoArgs,
		PreRunE: func(*cobra.Command, []string) error { return options.check() },
		RunE: func(cmd *cobra.Command, _ []string) error {
			snapshots, err := options.list(cmd.Context())
			if err != nil {
				return err
			}
			snapshots = slices.DeleteFunc(snapshots, func(s control.SnapshotSummary) bool {
				return !all && plan.CheckName(s.Name) != nil // the node's own have a prefix that no name can have
			})
			if asJSON {
				return printJSONList(cmd.OutOrStdout(), snapshots)
			}
			rows := [][]any{{"NAMESPACE", "NAME", "HOLDS", "SIZE", "CREATED", "IMAGE"}}
			for _, s := range snapshots {
				rows = append(rows, []any{s.Namespace, s.Name, describeContent(s.HasMemory), s.Size, s.CreatedAt.Local().Format(time.DateTime), cmp.Or(s.Problem, s.Image)})
			}
			return printTable(cmd.OutOrStdout(), rows)
		},
	}
	options.declare(cmd.Flags())
	cmd.Flags().BoolVarP(&all, "all", "a", false, "also list cached set-ups, booted guests and fork points")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func snapshotRemoveCommand() *cobra.Command {
	var options storeOptions
	cmd := &cobra.Command{
		Use: "rm NAME...", Aliases: []string{"remove"}, Short: "Remove snapshots; sandboxes that started from them go on", Args: cobra.MinimumNArgs(1),
		PreRunE: func(*cobra.Command, []string) error { return options.check() },
		RunE: func(cmd *cobra.Command, names []string) (err error) {
			for _, name := range names {
				err = errors.Join(err, options.remove(cmd.Context(), name))
			}
			return err
		},
	}
	options.declare(cmd.Flags())
	cmd.Flags().Lookup("namespace").Usage = `look in the namespace ` + "`NAME`" + ` (default "default")`
	return cmd
}
