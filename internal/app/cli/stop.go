package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/client"
)

func stopCommand() *cobra.Command {
	var (
		options fleetOptions
		grace   time.Duration
	)
	cmd := &cobra.Command{
		Use:   "stop [flags] SANDBOX...",
		Short: "End sandboxes, and keep their records",
		Args:  cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, refs []string) error {
			if grace < 0 {
				return errors.New("--grace cannot be negative")
			}
			errs := make([]error, len(refs))
			var stopping errgroup.Group
			stopping.SetLimit(maxAsked)
			for i, ref := range refs {
				stopping.Go(func() error {
					errs[i] = options.use(cmd.Context(), ref, func(box *client.Sandbox) error {
						err := box.Stop(cmd.Context(), grace)
						if err == nil {
							sayEnded(cmd.Context(), box)
						}
						return err
					})
					return nil
				})
			}
			_ = stopping.Wait()
			return errors.Join(errs...)
		},
	}
	options.declare(cmd.Flags())
	cmd.Flags().DurationVar(&grace, "grace", stopGrace, "kill a command that has not obeyed its stop signal after `DURATION`")
	return cmd
}

// use runs work on the sandbox that an argument names. It is safe for concurrent use.
func (o fleetOptions) use(ctx context.Context, ref string, work func(*client.Sandbox) error) error {
	f, box, err := o.find(ctx, ref)
	if f != nil {
		defer f.Close()
	}
	if err != nil {
		return err
	}
	return work(box)
}

// sayEnded gives the name by which other commands take the sandbox's record.
func sayEnded(ctx context.Context, box *client.Sandbox) {
	message := box.Name + " has ended"
	if box.Node != "" {
		message += fmt.Sprintf("; its record is that of allocation %.8s", box.ID)
	} else if files, err := box.Record(ctx); err == nil && box.Managed {
		message += "; its record is " + files.Name
	}
	say(message)
}
