package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/client/filecopy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func cpCommand() *cobra.Command {
	var (
		options operatorOptions
		maxSize string
		copier  filecopy.Copier
	)
	cmd := &cobra.Command{
		Use:   "cp [flags] SOURCE DESTINATION",
		Short: "Copy a file or a directory into or out of a sandbox",
		Long: `Copy a file or a directory into or out of a sandbox. One of the two is SANDBOX:PATH.

A destination that is a directory gets the source under its own name, or only what is
in the source if that ends in "/.". Links that would lead out of a copy from a sandbox
are left out, as are devices, pipes and sockets. It then copies the rest and exits 1.`,
		Example:           "  paddock cp ./src dev:/app\n  paddock cp dev:/app/report.html .",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: completeCopyArg,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			copier.MaxBytes, err = plan.ParseSize(maxSize)
			if err != nil {
				return fmt.Errorf("--max-size: %w", err)
			}
			from, source := splitCopyArg(args[0])
			to, dest := splitCopyArg(args[1])
			if (from == "") == (to == "") {
				return errors.New("exactly one of the source and the destination must be SANDBOX:PATH; write a file of yours with a colon as ./a:b")
			}
			ctx, stop := untilInterrupted(cmd.Context())
			defer stop()
			isPartial := false
			copier.LeftOut = func(name, why string) {
				isPartial = true
				say(fmt.Sprintf("left out %q: %s", name, why))
			}
			err = options.useOrEvidence(ctx, from+to, func(box *client.Sandbox) error {
				guest, err := box.Guest(ctx)
				if err != nil {
					return err
				}
				copier.Guest = guest
				if from != "" {
					return explainEnd(ctx, box, copier.Out(ctx, source, dest))
				}
				return explainEnd(ctx, box, copier.In(ctx, source, dest))
			})
			if err == nil && isPartial {
				return exitStatus(exitNo)
			}
			return err
		},
	}
	cmd.Flags().StringVarP(&copier.User, "user", "u", "", "read and write as the image's `USER`[:GROUP], if the task runs as root")
	cmd.Flags().StringVar(&maxSize, "max-size", "4GiB", "copy at most `SIZE` out of a sandbox")
	options.declare(cmd.Flags())
	return cmd
}

// splitCopyArg splits SANDBOX:PATH. The sandbox is empty for a path on this machine.
func splitCopyArg(arg string) (sandbox, path string) {
	if sandbox, path, found := strings.Cut(arg, ":"); found && sandbox != "" && !strings.ContainsAny(arg[:1], "./") {
		return sandbox, path
	}
	return "", arg
}
