package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

func drainCommand() *cobra.Command {
	var (
		keyFile  string
		deadline time.Duration
	)
	cmd := &cobra.Command{
		Use: "drain NODE", Short: "Move a Nomad node's sandboxes to other nodes, and then drain it", Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if deadline <= 0 {
				return errors.New("--deadline must be longer than 0s")
			}
			keyFile = cmp.Or(keyFile, os.Getenv(keyVariable))
			if keyFile == "" {
				return client.ErrNoKey
			}
			c, err := client.Nomad(client.Placement{})
			if err != nil {
				return err
			}
			defer c.Close()
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
			defer stop()
			err = client.WithSigner(keyFile, func(key ssh.Signer) error {
				return c.Drain(ctx, args[0], key, deadline, func(m client.Move) {
					if m.Err != nil {
						say(fmt.Sprintf("%s was not moved: %s", describeSandbox(m.From), printable.String(m.Err.Error())))
					} else {
						fmt.Fprintf(cmd.OutOrStdout(), "%s: %s\n", describeSandbox(m.From), describeMove(m))
					}
				})
			})
			if errors.Is(err, client.ErrNotDrained) {
				say(err.Error() + ": run this again once that is dealt with, or open the node with `nomad node eligibility -enable`")
				return exitStatus(exitNo)
			}
			if err == nil {
				fmt.Fprintf(cmd.OutOrStdout(), "%s has no sandbox left, and Nomad is draining it\n", printable.String(args[0]))
			}
			return err
		},
	}
	cmd.Flags().StringVar(&keyFile, "key", "", "sign as an operator with the SSH key in `FILE` (default: $"+keyVariable+")")
	cmd.Flags().DurationVar(&deadline, "deadline", time.Hour, "give the tasks of other drivers `DURATION` to leave, once the sandboxes have")
	return cmd
}

func describeMove(m client.Move) string {
	moved := "moved to " + printable.String(m.To)
	switch {
	case m.To == "":
		return "stopped; a batch runs its trial again elsewhere, and a build has to be run again"
	case m.With == control.MovedWithMemory:
		return moved + " with its memory; its command goes on"
	case m.With == control.MovedWithFiles:
		return moved + " with its files alone; its command has started again"
	}
	return moved
}
