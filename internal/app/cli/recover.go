package cli

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

type recoverOptions struct {
	clientOptions
	policyPath, user      string
	shell, detach, remove bool
}

func recoverCommand() *cobra.Command {
	var o recoverOptions
	cmd := &cobra.Command{
		Use:   "recover [flags] RECORD [-- COMMAND [ARG]...]",
		Short: "Collect a task's work again from its kept disk",
		Long: `Start a fresh sandbox, with no network, on the files of a task whose work did not all come
back. Collect the patch and the artifacts into a new record, and print that record's name for
paddock apply. A shell or a command runs first, and what it changes is collected too. The
kept disk and the task's own record stay as they are.

The exit status is 0 if all the work came back, and 125 if not. A kept disk's name will do
for RECORD.

` + recordHelp,
		Example: "  paddock apply \"$(paddock recover /tmp/fix)\"\n  paddock recover /tmp/fix -- rm core.dump\n  paddock recover --remove /tmp/fix",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			switch argv := args[1:]; {
			case len(argv) > 0 && cmd.ArgsLenAtDash() != 1:
				return errors.New("give one record, and any command after --")
			case len(argv) > 0 && (o.shell || o.detach || o.remove):
				return errors.New("a command cannot go with --shell, --detach or --remove")
			case o.nomad:
				if err := refuseOperatorFlags(cmd.Flags()); err != nil {
					return err
				}
			}
			return o.run(cmd.Context(), cmd.OutOrStdout(), args[0], args[1:])
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.BoolVar(&o.shell, "shell", false, "open a shell on the files, and collect when it exits")
	flags.BoolVarP(&o.detach, "detach", "d", false, "print the sandbox's name and leave it running, for exec, cp and diff; stop collects")
	flags.BoolVar(&o.remove, "remove", false, "delete the kept disk and all that is on it, and collect nothing")
	flags.StringVar(&o.user, "user", "", "run as the image's `USER`[:GROUP] (default: the task's)")
	flags.StringVar(&o.policyPath, "policy", "", "apply the profiles in `PATH`")
	flags.BoolVar(&o.nomad, "nomad", false, nomadUsage)
	o.host.declareMachine(flags)
	cmd.MarkFlagsMutuallyExclusive("shell", "detach", "remove")
	return cmd
}

func (o *recoverOptions) run(ctx context.Context, out io.Writer, ref string, argv []string) error {
	c, err := openClient(o.nomad, o.placement, o.host, o.policyPath)
	if err != nil {
		return err
	}
	defer c.Close()
	disk, err := c.FindKeptDisk(ctx, "", ref)
	switch {
	case errors.Is(err, wire.NotFound) && !o.nomad:
		return fmt.Errorf("%w in %s: it has been removed, or needs --state-dir or --nomad", err, o.host.stateDir)
	case err != nil:
		return err
	case o.remove:
		return c.RemoveKeptDisk(ctx, disk)
	}

	spec := disk.Spec()
	spec.User, spec.Operator = o.user, !o.nomad
	starting, stop := untilInterrupted(ctx)
	box, err := c.Start(starting, spec)
	stop()
	if err != nil {
		return err
	}
	if o.detach {
		_, err := fmt.Fprintln(out, box.Name)
		return err
	}
	if o.shell || len(argv) > 0 {
		visit(ctx, box, argv)
	}
	return collect(ctx, out, box, disk)
}

// visit runs a command, or a shell if argv is empty. However that ends, the work is still collected.
func visit(ctx context.Context, box *client.Sandbox, argv []string) {
	o := execOptions{interactive: true}
	err := o.parse(append([]string{box.Name, "--"}, argv...))
	if err == nil {
		err = o.runIn(ctx, box)
	}
	if err != nil {
		say("the command failed: " + err.Error())
	}
}

// collect ends a sandbox that reads a kept disk, and reports what came back.
func collect(ctx context.Context, out io.Writer, box *client.Sandbox, disk client.KeptDisk) error {
	if err := box.Stop(ctx, stopGrace); err != nil {
		return err
	}
	found, err := box.Record(ctx)
	if err != nil {
		return err
	}
	result, err := found.Result()
	if err != nil {
		return err
	}
	if _, err := fmt.Fprintln(out, found.Name); err != nil {
		return err
	}
	summarizeWork(result, found.Name)
	say(fmt.Sprintf("the disk stays until you run `paddock recover --remove %s`", printable.Word(disk.Name)))
	return exitWith(result)
}
