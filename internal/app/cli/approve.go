package cli

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// decideTimeout allows for an SSH agent that asks before it signs.
const decideTimeout = 2 * time.Minute

// decideOptions are the flags of `paddock approve` and `paddock deny`.
type decideOptions struct {
	clientOptions
	approve       bool
	task, keyFile string
	json          bool
}

func decideCommand(name, short string) *cobra.Command {
	o := decideOptions{approve: name == "approve"}
	cmd := &cobra.Command{
		Use:   name + " [--nomad] SANDBOX [REQUEST --key FILE]",
		Short: short,
		Long: short + `. Without REQUEST, show those that are waiting, with their IDs.

SANDBOX is the name or ID of a sandbox on this host, or with --nomad of an allocation. The key
is an Ed25519 SSH key that the policy names. If it has a passphrase, or FILE is its .pub,
the SSH agent signs.`,
		Args: cobra.RangeArgs(1, 2),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), decideTimeout)
			defer cancel()
			ref := args[0]
			if o.task != "" {
				ref += "/" + o.task
			}
			return o.use(ctx, ref, func(box *client.Sandbox) error {
				if len(args) == 1 {
					return o.list(ctx, cmd.OutOrStdout(), box)
				}
				return o.decide(ctx, cmd.OutOrStdout(), box, args[1])
			})
		},
	}
	o.declare(cmd.Flags())
	cmd.Flags().StringVar(&o.task, "task", "", "the task's `NAME`, if the allocation has several")
	cmd.Flags().StringVar(&o.keyFile, "key", "", "sign with the SSH key in `FILE`")
	cmd.Flags().BoolVar(&o.json, "json", false, "show the waiting requests as one JSON array, with bodies in base64")
	return cmd
}

func (o *decideOptions) list(ctx context.Context, out io.Writer, box *client.Sandbox) error {
	waiting, err := box.Approvals(ctx)
	if err != nil {
		return err
	}
	if !o.json {
		showWaiting(out, waiting)
		return nil
	}
	type withID struct {
		ID string `json:"id"`
		control.ApprovalRequest
	}
	var list []withID
	for _, r := range waiting {
		list = append(list, withID{r.ID(), r})
	}
	return printJSONList(out, list)
}

func (o *decideOptions) decide(ctx context.Context, out io.Writer, box *client.Sandbox, id string) error {
	request, err := box.SignDecision(ctx, id, o.approve, o.keyFile)
	if err != nil {
		return err
	}
	verb := "Denied"
	if o.approve {
		verb = "Approved"
	}
	fmt.Fprintln(out, verb, requestLine(request))
	return nil
}

func requestLine(r control.ApprovalRequest) string {
	return printable.String(strings.Join(r.Methods, " as ") + " " + r.URL)
}

// showWaiting marks each line of a body, so that none can pass for Paddock's own.
func showWaiting(out io.Writer, waiting []control.ApprovalRequest) {
	if len(waiting) == 0 {
		say("no request is waiting")
	}
	for _, r := range waiting {
		fmt.Fprintf(out, "%s  %s\n", r.ID(), requestLine(r))
		fmt.Fprintln(out, printable.String(fmt.Sprintf("  from %s, with credential %s", r.Task, r.Credential)))
		fmt.Fprintln(out, printable.String(fmt.Sprintf("  for %s to decide by %s", strings.Join(r.Approvers, " or "), r.Deadline.Format(time.RFC3339))))
		for line := range strings.Lines(string(r.Body)) {
			fmt.Fprintln(out, "  |", printable.String(strings.TrimRight(line, "\r\n")))
		}
		if r.Partial {
			fmt.Fprintln(out, "  The body goes on. The rest cannot be shown, and could be anything.")
		}
	}
}
