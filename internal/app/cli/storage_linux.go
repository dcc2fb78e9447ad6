package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/store/volume"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/blockqueue"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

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
			host, err := options.host.host()
			if err != nil {
				return err
			}
			request, err := options.toRequest(cmd.Flags(), args[1:])
			if err != nil {
				return err
			}
			config, err := attachedConfig(cmd.Context(), host, &options, request)
			if err != nil {
				return err
			}
			config.SaveAs = &control.SnapshotRequest{Name: args[0], DiskOnly: config.Plan.Storage.DiskOnly || config.Plan.Storage.NamedVolumes != nil}
			return createSnapshot(cmd, host, config, asJSON)
		},
	}
	options.declare(cmd.Flags())
	cmd.Flags().SetInterspersed(true)
	cmd.Flags().BoolVar(&asJSON, "json", false, "describe the snapshot in JSON, and send the command's output to standard error")
	return cmd
}

func createSnapshot(cmd *cobra.Command, host sandbox.Host, config sandbox.Config, asJSON bool) error {
	ctx, ref := cmd.Context(), config.SnapshotRef(config.SaveAs.Name)
	// Begin a snapshot and drop it, so that one that would be refused is refused before the command runs.
	draft, err := host.Snapshots().Begin(ctx, ref, snapshot.Source{Plan: config.Plan})
	if err != nil {
		return err
	}
	draft.Close()

	output := os.Stdout
	if asJSON {
		output = os.Stderr
	}
	if err := runSandbox(ctx, host, config, attachment{stdout: output}); err != nil {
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

// snapshotOptions are the flags of commands that read one of this machine's snapshots.
type snapshotOptions struct {
	hostOptions
	namespace string
	asJSON    bool
}

func (o *snapshotOptions) declare(flags *pflag.FlagSet) {
	stateDirFlag(flags, &o.stateDir)
	flags.StringVar(&o.namespace, "namespace", "default", "look in the namespace `NAME`")
	flags.BoolVar(&o.asJSON, "json", false, "print JSON")
}

func (o *snapshotOptions) openSnapshot(ctx context.Context, name string) (*snapshot.Snapshot, error) {
	return sandbox.Host{StateDir: o.stateDir}.Snapshots().Open(ctx, snapshot.Ref{Namespace: o.namespace, Name: name})
}

func snapshotInspectCommand() *cobra.Command {
	var options snapshotOptions
	cmd := &cobra.Command{
		Use: "inspect NAME", Short: "Say what a snapshot holds and what made it", Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			snap, err := options.openSnapshot(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			defer snap.Close()
			if options.asJSON {
				snap.Plan.Env = snap.Plan.HarmlessEnv() // a fork point has the others too
				if snap.Move != nil {
					snap.Move.Env = nil
				}
				return printJSON(cmd.OutOrStdout(), snap.Manifest)
			}
			return printTable(cmd.OutOrStdout(), describeSnapshot(snap))
		},
	}
	options.declare(cmd.Flags())
	return cmd
}

func describeSnapshot(m *snapshot.Snapshot) [][]any {
	limits := m.Plan.Limits
	rows := [][]any{
		{"Name", m.Name}, {"Namespace", m.Namespace}, {"Digest", m.Digest}, {"Format", m.Version},
		{"Created", m.CreatedAt.Local().Format(time.DateTime)}, {"Holds", describeContent(m.HasMemory())},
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
			snap, err := options.openSnapshot(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			defer snap.Close()
			host, err := options.host()
			if err != nil {
				return err
			}
			images, err := host.Images()
			if err != nil {
				return err
			}
			pushed, err := snap.Push(cmd.Context(), images, args[1])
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
	options.declareRegistry(cmd.Flags())
	return cmd
}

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
				return errors.Join(err, printJSONList(cmd.OutOrStdout(), volumes))
			}
			rows := [][]any{{"NAMESPACE", "NAME", "SIZE", "FOR", "IN USE BY", "LAST MOUNTED"}}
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
			return errors.Join(err, printTable(cmd.OutOrStdout(), rows))
		},
	}
	stateDirFlag(cmd.Flags(), &host.StateDir)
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
	stateDirFlag(cmd.Flags(), &host.StateDir)
	cmd.Flags().StringVar(&namespace, "namespace", "default", "look in the namespace `NAME`")
	return cmd
}

func gcCommand() *cobra.Command {
	var (
		host       sandbox.Host
		config     node.CacheConfig
		recordsAge string
		asJSON     bool
	)
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Remove abandoned sandboxes, and trim the caches",
		Long: `Remove abandoned sandboxes. Remove from the caches what has not been used for a while,
and then the least recently used until each is within its limit. Unload the eBPF programs
that no sandbox is using.

Named snapshots, volumes, whatever a sandbox is using and records that hold a patch or
artifacts stay. Other records go after 30 days.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			host.Caches, err = config.Parse()
			if err != nil {
				return err
			}
			removeRecords := cmd.Flags().Changed("records-older-than")
			age, ageErr := plan.ParseDuration(recordsAge)
			if removeRecords && ageErr != nil {
				return fmt.Errorf("--records-older-than: %w", ageErr)
			}
			swept, sweepErr := host.Sweep(cmd.Context())
			c, pruneErr := node.PruneCaches(cmd.Context(), host)
			if removeRecords {
				pruneErr = errors.Join(pruneErr, node.RemoveLocalRecords(host, &c, age))
			}
			if asJSON {
				err = printJSON(cmd.OutOrStdout(), struct {
					Sandboxes int `json:"sandboxes"`
					node.Pruned
				}{swept, c})
			} else {
				fmt.Fprintf(cmd.OutOrStdout(), "removed %d sandboxes and %d layers, %d cached snapshots, %d boot files and %d records (%s)\n",
					swept, c.Layers, c.Snapshots, c.KernelFiles, c.Records, c.Size)
			}
			return errors.Join(sweepErr, pruneErr, ebpf.Unload(), blockqueue.Sweep(), err)
		},
	}
	flags, defaults := cmd.Flags(), sandbox.Caches{}.OrDefaults()
	stateDirFlag(flags, &host.StateDir)
	flags.StringVar(&config.UnusedFor, "unused-for", "7d", "remove what no task has started from for `DURATION`")
	flags.StringVar(&config.Images, "max-images", defaults.Images.String(), "keep at most `SIZE` of image layers")
	flags.StringVar(&config.Snapshots, "max-snapshots", defaults.Snapshots.String(), "keep at most `SIZE` of set-ups, booted guests and fork points")
	flags.StringVar(&config.Kernels, "max-boot", defaults.Kernels.String(), "keep at most `SIZE` of kernels and guest agents")
	flags.StringVar(&recordsAge, "records-older-than", "", "also delete the records of sandboxes that ran outside Nomad and ended `DURATION` ago, with their work")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}
