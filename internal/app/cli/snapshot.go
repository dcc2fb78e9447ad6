package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func snapshotCommand() *cobra.Command {
	return group("snapshot", "Save sandboxes, to start others from",
		snapshotCreateCommand(), snapshotSaveCommand(), snapshotListCommand(), snapshotInspectCommand(), snapshotRemoveCommand(), snapshotPushCommand())
}

func snapshotCreateCommand() *cobra.Command {
	var (
		options runOptions
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:   "create NAME [flags] -- COMMAND [ARG]...",
		Short: "Run a command in a new sandbox, and save the result",
		Long: `Run a command as paddock run does. If it exits with status 0, save the sandbox's files
and, under a VM, the processes that it left running.`,
		Example: "  paddock snapshot create deps --image python:3.13-slim --allow @pypi -- pip install pytest\n  paddock run --snapshot deps -- pytest --version",
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) < 2 || cmd.ArgsLenAtDash() == 0 || cmd.ArgsLenAtDash() > 1 {
				return errors.New("give a name, then -- and a command; see `paddock snapshot create --help`")
			}
			if err := plan.CheckName(args[0]); err != nil {
				return err
			}
			config, err := options.config(cmd.Context(), cmd.Flags(), args[1:])
			if err != nil {
				return err
			}
			config.SaveAs = &control.SnapshotRequest{Name: args[0], DiskOnly: config.Plan.Storage.DiskOnly || config.Plan.Storage.Volumes != nil}
			return createSnapshot(cmd, options.host, config, asJSON)
		},
	}
	options.declare(cmd.Flags())
	cmd.Flags().SetInterspersed(true)
	cmd.Flags().BoolVar(&asJSON, "json", false, "describe the snapshot in JSON, and send the command's output to standard error")
	return cmd
}

func createSnapshot(cmd *cobra.Command, host sandbox.Host, config sandbox.Config, asJSON bool) error {
	ctx, ref := cmd.Context(), config.SnapshotRef(config.SaveAs.Name)
	// What would be refused in the end is refused before the command has run.
	if err := checkIsolation(host, config.Plan.Isolation); err != nil {
		return err
	}
	trial, err := host.Snapshots().Begin(ctx, ref, snapshot.Source{Plan: config.Plan})
	if err != nil {
		return err
	}
	trial.Close()

	output := os.Stdout
	if asJSON {
		output = os.Stderr
	}
	if err := run(ctx, host, config, output); err != nil {
		say(fmt.Sprintf("%s was not saved", ref))
		return err
	}
	snap, err := host.Snapshots().Open(ctx, ref)
	if err != nil {
		return err
	}
	defer snap.Close()
	return reportSaved(cmd.OutOrStdout(), control.SnapshotResponse{Name: snap.Name, Digest: snap.Digest, HasMemory: snap.HasMemory()}, asJSON)
}

func reportSaved(out io.Writer, saved control.SnapshotResponse, asJSON bool) error {
	if asJSON {
		return printJSON(out, saved)
	}
	say(fmt.Sprintf("saved snapshot %s (%s)", saved.Name, holds(saved.HasMemory)))
	return nil
}

func holds(memory bool) string {
	if memory {
		return "disk and memory"
	}
	return "disk"
}

func snapshotSaveCommand() *cobra.Command {
	var (
		options fleetOptions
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
	fleetOptions
	through string
}

func (o *storeOptions) declare(flags *pflag.FlagSet) {
	o.fleetOptions.declare(flags)
	flags.StringVar(&o.through, "through", "", "use the node and the namespace of the running `SANDBOX`, as --nomad needs")
}

func (o *storeOptions) check() error {
	if o.nomad && o.through == "" {
		return errors.New("snapshots stay on their node: with --nomad, add --through and a sandbox that runs there")
	}
	return nil
}

func (o *storeOptions) list(ctx context.Context) (snapshots []control.SnapshotSummary, err error) {
	switch {
	case o.through != "":
		err = o.use(ctx, o.through, func(box *client.Sandbox) (err error) {
			snapshots, err = box.Snapshots(ctx)
			return err
		})
		return snapshots, err
	case o.namespace != "":
		return o.host.ListSnapshots(o.namespace)
	}
	return o.host.ListAllSnapshots()
}

func (o *storeOptions) remove(ctx context.Context, name string) error {
	if o.through == "" {
		return o.host.Snapshots().Remove(ctx, snapshot.Ref{Namespace: cmp.Or(o.namespace, "default"), Name: name})
	}
	return o.use(ctx, o.through, func(box *client.Sandbox) error { return box.RemoveSnapshot(ctx, name) })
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
				return !all && snapshot.Ref{Name: s.Name}.Kind() != snapshot.Named
			})
			if asJSON {
				return printJSON(cmd.OutOrStdout(), append([]control.SnapshotSummary{}, snapshots...))
			}
			var rows [][]any
			for _, s := range snapshots {
				rows = append(rows, []any{s.Namespace, s.Name, holds(s.HasMemory), s.Size, s.CreatedAt.Local().Format(time.DateTime), cmp.Or(s.Problem, s.Image)})
			}
			return printRows(cmd.OutOrStdout(), "NAMESPACE\tNAME\tHOLDS\tSIZE\tCREATED\tIMAGE", rows)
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

// snapshotOptions are the flags of commands that read one of this machine's snapshots.
type snapshotOptions struct {
	host      sandbox.Host
	namespace string
	asJSON    bool
}

func (o *snapshotOptions) declare(flags *pflag.FlagSet) {
	stateDirFlag(flags, &o.host)
	flags.StringVar(&o.namespace, "namespace", "default", "look in the namespace `NAME`")
	flags.BoolVar(&o.asJSON, "json", false, "print JSON")
}

func (o *snapshotOptions) open(ctx context.Context, name string) (*snapshot.Snapshot, error) {
	return o.host.Snapshots().Open(ctx, snapshot.Ref{Namespace: o.namespace, Name: name})
}

func snapshotInspectCommand() *cobra.Command {
	var options snapshotOptions
	cmd := &cobra.Command{
		Use: "inspect NAME", Short: "Say what a snapshot holds and what made it", Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			snap, err := options.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			defer snap.Close()
			if options.asJSON {
				return printJSON(cmd.OutOrStdout(), snap.Manifest)
			}
			return printRows(cmd.OutOrStdout(), "", describeSnapshot(snap))
		},
	}
	options.declare(cmd.Flags())
	return cmd
}

func describeSnapshot(m *snapshot.Snapshot) [][]any {
	limits := m.Plan.Limits
	rows := [][]any{
		{"Name", m.Name}, {"Namespace", m.Namespace}, {"Digest", m.Digest}, {"Format", m.Version},
		{"Created", m.CreatedAt.Local().Format(time.DateTime)}, {"Holds", holds(m.HasMemory())},
		{"Image", m.Plan.Image}, {"Image digest", m.Image.Digest},
		{"Sandbox", m.Sandbox}, {"Command", fmt.Sprintf("%q", slices.Concat(m.Plan.Entrypoint, m.Plan.Command))},
		{"Isolation", m.Plan.Isolation}, {"Limits", fmt.Sprintf("%v CPUs, %s of memory, %s of disk", limits.CPUs, limits.Memory, limits.Disk)},
	}
	if m.Parent != nil {
		rows = append(rows, []any{"Parent", m.Parent.Name + " (" + m.Parent.Digest + ")"})
	}
	if m.HasMemory() {
		rows = append(rows, []any{"Machine", m.Shape})
		shape, _ := machine.ReadShape(m.MachineDir()) // a restore says why, if that cannot be read
		for _, name := range slices.Sorted(maps.Keys(shape)) {
			rows = append(rows, []any{"  " + name, shape[name]})
		}
	}
	return rows
}

func snapshotPushCommand() *cobra.Command {
	var options snapshotOptions
	cmd := &cobra.Command{
		Use: "push NAME REF", Short: "Push a snapshot's files to a registry, as an OCI image", Args: cobra.ExactArgs(2),
		Example: "  paddock snapshot push deps registry.example/team/deps:v1",
		RunE: func(cmd *cobra.Command, args []string) error {
			snap, err := options.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			defer snap.Close()
			pushed, err := pushSnapshot(cmd.Context(), options.host, snap, args[1])
			if err != nil {
				return err
			}
			if options.asJSON {
				return printJSON(cmd.OutOrStdout(), map[string]string{"image": pushed})
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), pushed)
			return err
		},
	}
	options.declare(cmd.Flags())
	cmd.Flags().StringVar(&options.host.UpstreamCA, "upstream-ca", "", "also trust the authorities in the PEM `FILE`")
	mirrorFlag(cmd.Flags(), &options.host)
	return cmd
}

// pushSnapshot leaves out the command and the environment, which may not be for publishing.
func pushSnapshot(ctx context.Context, host sandbox.Host, snap *snapshot.Snapshot, to string) (string, error) {
	if snap.Disk == nil {
		return "", fmt.Errorf("%s holds only a VM, which stays on its node", snap.Ref)
	}
	images, err := host.Images()
	if err != nil {
		return "", err
	}
	export := image.Export{Image: *snap.Disk, Base: snap.Plan.Image, Created: snap.CreatedAt, CreatedBy: "paddock snapshot " + snap.Name}
	export.Config.User = cmp.Or(snap.Plan.User, export.Config.User)
	export.Config.WorkingDir = cmp.Or(snap.Plan.WorkDir, export.Config.WorkingDir)
	return images.Push(ctx, export, to)
}
