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

const (
	// stopGrace is how long a command has to obey an interrupt.
	stopGrace = 10 * time.Second
	// parallelStops is how many sandboxes are stopped at a time.
	parallelStops = 16
)

func stopCommand() *cobra.Command {
	var (
		options clientOptions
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
			stopping.SetLimit(parallelStops)
			for i, ref := range refs {
				stopping.Go(func() error {
					errs[i] = options.use(cmd.Context(), ref, func(box *client.Sandbox) error {
						if err := box.Stop(cmd.Context(), grace); err != nil {
							return err
						}
						sayEnded(cmd.Context(), box)
						return nil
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

// sayEnded reports a sandbox's end, with the name of its record.
func sayEnded(ctx context.Context, box *client.Sandbox) {
	message := box.Name + " has ended"
	if box.Node != "" {
		message += fmt.Sprintf("; its record is that of allocation %.8s", box.ID)
	} else if files, err := box.Record(ctx); err == nil && box.StartedByClient {
		message += "; its record is " + files.Name
	}
	say(message)
}

// stateCommand returns a command that sends one request to each sandbox that it is given.
func stateCommand(name, short string, change func(*client.Sandbox, context.Context) error) *cobra.Command {
	var options operatorOptions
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
