package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy"
)

// maxForks bounds one command.
const maxForks = 1000

type forkOptions struct {
	clientOptions
	name, policyPath string
	count            int
	diskOnly, asJSON bool
}

func forkCommand() *cobra.Command {
	var o forkOptions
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
			case o.count < 1 || o.count > maxForks:
				return fmt.Errorf("--count must be from 1 to %d", maxForks)
			case o.nomad:
				if err := refuseOperatorFlags(cmd.Flags()); err != nil {
					return err
				}
			}
			ctx, stop := untilInterrupted(cmd.Context())
			defer stop()
			return o.use(ctx, args[0], func(box *client.Sandbox) error {
				forks, err := o.fork(ctx, box, args[1:])
				if err == nil && o.asJSON {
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
	o.declare(flags)
	o.placement.declare(flags)
	flags.IntVarP(&o.count, "count", "n", 1, "start `N` forks")
	flags.StringVar(&o.name, "name", "", "name the fork `NAME`, or several NAME-1, NAME-2 and so on")
	flags.BoolVar(&o.diskOnly, "disk-only", false, "copy the files, but not a VM's running processes")
	flags.StringVar(&o.policyPath, "policy", "", "read credentials and profiles from `PATH`, as the original did")
	flags.BoolVar(&o.asJSON, "json", false, "print JSON")
	return cmd
}

func (o *forkOptions) fork(ctx context.Context, box *client.Sandbox, argv []string) ([]*client.Sandbox, error) {
	original, err := box.Describe(ctx)
	if err != nil {
		return nil, err
	}
	spec := client.Spec{Request: policy.RequestFor(original.Plan)}
	spec.Spec.SnapshotDiskOnly = o.diskOnly
	if len(argv) > 0 {
		spec.Spec.Command, spec.Spec.Args = argv[0], argv[1:]
	}
	specs := make([]client.Spec, o.count)
	for i := range specs {
		specs[i] = spec
		specs[i].Name = o.name
		if o.name != "" && o.count > 1 {
			specs[i].Name = fmt.Sprintf("%s-%d", o.name, i+1)
		}
	}
	if o.nomad {
		return box.Fork(ctx, specs...)
	}
	host, err := o.host.open()
	if err != nil {
		return nil, err
	}
	c, err := host.forkClient(o.policyPath, box.Info)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	return c.Sandbox(box.Info).Fork(ctx, specs...)
}
