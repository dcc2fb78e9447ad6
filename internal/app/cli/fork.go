package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/client/local"
)

// maxForks bounds one command.
const maxForks = 1000

type forker struct {
	fleetOptions
	name, policyPath string
	count            int
	diskOnly, asJSON bool
}

func forkCommand() *cobra.Command {
	var k forker
	cmd := &cobra.Command{
		Use:   "fork [flags] SANDBOX [-- COMMAND [ARG]...]",
		Short: "Start copies of a running sandbox, and print their names",
		Long: `Start copies of a running sandbox on its node, with its limits, hosts and credentials.

Under a VM a fork has the original's running processes; under namespace isolation, only its
files. With no command, a fork stays up until it is stopped or reaches a limit.`,
		Example: "  paddock fork --count 3 --name try agent",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case len(args) > 1 && cmd.ArgsLenAtDash() != 1:
				return errors.New("give one sandbox, and any command after --; to name the fork, use --name")
			case k.count < 1 || k.count > maxForks:
				return fmt.Errorf("--count must be from 1 to %d", maxForks)
			case k.nomad:
				if err := refuseOperatorFlags(cmd.Flags()); err != nil {
					return err
				}
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
			defer stop()
			return k.use(ctx, args[0], func(box *client.Sandbox) error {
				forks, err := k.fork(ctx, box, args[1:])
				if err == nil && k.asJSON {
					return printJSON(cmd.OutOrStdout(), forks)
				}
				for _, fork := range forks {
					fmt.Fprintln(cmd.OutOrStdout(), fork.Name)
				}
				return err
			})
		},
	}
	flags := cmd.Flags()
	k.declare(flags)
	k.placement.declare(flags)
	flags.IntVarP(&k.count, "count", "n", 1, "start `N` forks")
	flags.StringVar(&k.name, "name", "", "name the fork `NAME`, or several NAME-1, NAME-2 and so on")
	flags.BoolVar(&k.diskOnly, "disk-only", false, "copy the files, but not a VM's running processes")
	flags.StringVar(&k.policyPath, "policy", "", "read credentials and profiles from `PATH`, as the original did")
	flags.BoolVar(&k.asJSON, "json", false, "print JSON")
	return cmd
}

func (k *forker) fork(ctx context.Context, box *client.Sandbox, argv []string) ([]*client.Sandbox, error) {
	like, err := box.ForkSpec(ctx)
	if err != nil {
		return nil, err
	}
	like.Spec.SnapshotDiskOnly = k.diskOnly
	if len(argv) > 0 {
		like.Spec.Command, like.Spec.Args = argv[0], argv[1:]
	}
	specs := make([]client.Spec, k.count)
	for i := range specs {
		specs[i] = like
		if specs[i].Name = k.name; k.name != "" && k.count > 1 {
			specs[i].Name = fmt.Sprintf("%s-%d", k.name, i+1)
		}
	}
	if !k.nomad {
		f, err := k.fleetOf(box)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		box = f.Sandbox(box.Info)
	}
	return box.Fork(ctx, specs...)
}

// fleetOf returns a local fleet with the settings that box was started with.
func (k *forker) fleetOf(box *client.Sandbox) (*client.Client, error) {
	original, err := k.host.Open(box.ID)
	if err != nil {
		return nil, err
	}
	state := original.State()
	if state.Plan.PolicyHash != "" && k.policyPath == "" {
		return nil, fmt.Errorf("%s runs under a policy, and so must its forks: add --policy, or --nomad for an allocation", box.Name)
	}
	state.Host.StateDir = k.host.StateDir
	return local.New(state.Host, preparer(state.Host, k.policyPath)), nil
}

// stateCommand returns a command that sends one request to each sandbox that it is given.
func stateCommand(name, short string, change func(*client.Sandbox, context.Context) error) *cobra.Command {
	var options fleetOptions
	cmd := &cobra.Command{
		Use: name + " [flags] SANDBOX...", Short: short, Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, refs []string) (err error) {
			for _, ref := range refs {
				err = errors.Join(err, options.use(cmd.Context(), ref, func(box *client.Sandbox) error {
					if err := change(box, cmd.Context()); err != nil {
						return fmt.Errorf("%s %s: %w", name, ref, err)
					}
					return nil
				}))
			}
			return err
		},
	}
	options.declare(cmd.Flags())
	return cmd
}

func pauseCommand() *cobra.Command {
	var toDisk bool
	cmd := stateCommand("pause", "Freeze sandboxes until they are resumed or used", func(box *client.Sandbox, ctx context.Context) error {
		return box.Pause(ctx, toDisk)
	})
	cmd.Flags().BoolVar(&toDisk, "to-disk", false, "also write a VM's memory to disk, and free it")
	return cmd
}

func resumeCommand() *cobra.Command {
	return stateCommand("resume", "Let paused sandboxes go on", (*client.Sandbox).Resume)
}

func resetCommand() *cobra.Command {
	return stateCommand("reset", "Return sandboxes to what they started from, and start their commands again", (*client.Sandbox).Reset)
}
