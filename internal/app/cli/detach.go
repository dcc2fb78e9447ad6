package cli

import (
	"context"
	"errors"
	"fmt"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/client"
)

// detachOptions are all the flags of `paddock run`, with those that leave a sandbox running.
type detachOptions struct {
	startOptions
	detach bool
	name   string
}

func (o *detachOptions) declare(flags *pflag.FlagSet) {
	flags.BoolVarP(&o.detach, "detach", "d", false, "print the sandbox's name and leave it running; with no command it only waits for exec")
	flags.StringVar(&o.name, "name", "", "call a detached sandbox `NAME`")
	o.startOptions.declare(flags)
}

func (o *detachOptions) detaching(flags *pflag.FlagSet) bool {
	return o.detach || o.nomad || flags.Changed("name") || flags.Changed("node-pool") || flags.Changed("constraint")
}

func (o *detachOptions) start(cmd *cobra.Command, argv []string) error {
	if _, err := o.placement.parse(o.nomad); err != nil {
		return err
	}
	switch {
	case !o.detach:
		return errors.New("--name and --nomad need --detach; then run commands with `paddock exec`")
	case o.recordDir != "":
		return errors.New("--record cannot go with --detach: `paddock stop` says where the record is")
	case o.publish != nil:
		return errors.New("--publish cannot go with --detach: reach a port with `paddock forward`")
	}
	f, err := o.open(cmd.Flags())
	if err != nil {
		return err
	}
	defer f.Close()
	request, err := o.toRequest(cmd.Flags(), argv)
	if err != nil {
		return err
	}
	ctx, stop := untilInterrupted(cmd.Context())
	defer stop()
	box, err := f.Start(ctx, client.Spec{Name: o.name, Request: request})
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), box.Name)
	return err
}

// untilInterrupted returns a context that ends when the program is asked to. A second
// signal then has its usual effect.
func untilInterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}
