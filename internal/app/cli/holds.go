package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func releaseCommand() *cobra.Command {
	var (
		o                    orderOptions
		entries, credentials []string
	)
	cmd := &cobra.Command{
		Use:   "release [flags] SANDBOX...",
		Short: "Undo a quarantine or, with --host or --credential, a revocation",
		Long: `Undo a quarantine or, with --host or --credential, a revocation. SANDBOX may have ended,
and may be the ID of a hold that "paddock holds" lists.`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, refs []string) error {
			hosts, err := parseHosts(entries)
			if err != nil {
				return fmt.Errorf("--host: %w", err)
			}
			isMeant := func(h client.Hold) bool {
				if len(hosts)+len(credentials) == 0 {
					return h.Kind == control.OrderQuarantine || slices.Contains(refs, h.Hold.Hold)
				}
				return slices.ContainsFunc(hosts, func(d plan.Destination) bool { return slices.Contains(h.Hosts, d) }) ||
					slices.ContainsFunc(credentials, func(name string) bool { return slices.Contains(h.Credentials, name) })
			}
			return o.withClient(func(c *client.Client, key ssh.Signer) (err error) {
				for _, ref := range refs {
					err = errors.Join(err, o.release(cmd, c, key, ref, isMeant))
				}
				return err
			})
		},
	}
	o.declare(cmd.Flags())
	cmd.Flags().StringArrayVar(&entries, "host", nil, "give back `HOST`, written as it was revoked")
	cmd.Flags().StringArrayVar(&credentials, "credential", nil, "give back the credential `NAME`")
	return cmd
}

func (o *orderOptions) release(cmd *cobra.Command, c *client.Client, key ssh.Signer, ref string, isMeant func(client.Hold) bool) error {
	holds, failure := c.FindHolds(cmd.Context(), o.searchNamespace(), ref)
	holds = slices.DeleteFunc(holds, func(h client.Hold) bool { return !isMeant(h) })
	if len(holds) == 0 {
		return errors.Join(fmt.Errorf("%.100s has no such quarantine or revocation: `paddock holds` lists those in force", ref), failure)
	}
	for _, h := range holds {
		if err := c.Release(cmd.Context(), h, o.reason, key); err != nil {
			failure = errors.Join(failure, fmt.Errorf("release %s: %w", ref, err))
			continue
		}
		fmt.Fprintf(cmd.OutOrStdout(), "%s: release of %s\n", printable.String(ref), h.Order)
	}
	return failure
}

// listCommand returns a command that prints what list finds, and then reports what that could not.
func listCommand[T any](name, short string, list func(context.Context, *client.Client, string) ([]T, error), show func(io.Writer, T)) *cobra.Command {
	var (
		o      clientOptions
		asJSON bool
	)
	cmd := &cobra.Command{
		Use: name + " [flags]", Short: short, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			c, err := o.open()
			if err != nil {
				return err
			}
			defer c.Close()
			items, err := list(cmd.Context(), c, o.searchNamespace())
			if asJSON {
				return errors.Join(printJSONList(cmd.OutOrStdout(), items), err)
			}
			if len(items) == 0 && err == nil {
				say("there are no " + name)
			}
			for _, item := range items {
				show(cmd.OutOrStdout(), item)
			}
			return err
		},
	}
	o.declare(cmd.Flags())
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON array")
	return cmd
}

func holdsCommand() *cobra.Command {
	list := func(ctx context.Context, c *client.Client, namespace string) ([]client.Hold, error) {
		return c.Holds(ctx, namespace)
	}
	return listCommand("holds", "List the quarantines and revocations in force, even those whose sandboxes have ended", list, func(out io.Writer, h client.Hold) {
		subject := "sandbox " + h.Sandbox
		if h.Job != "" {
			subject = fmt.Sprintf("job %s, allocation %.8s,", h.Job, h.Alloc)
		}
		fmt.Fprintf(out, "%s  %s\n", printable.String(h.Hold.Hold), h.Order)
		fmt.Fprintln(out, printable.String(fmt.Sprintf("  on %s in %s, by %s at %s", subject, h.Namespace, h.By, h.At.Format(time.RFC3339))))
		if h.Disk != "" {
			fmt.Fprintln(out, printable.String(fmt.Sprintf("  keeps the disk %s and the record %s", h.Disk, h.RecordDir)))
		}
	})
}

func requestsCommand() *cobra.Command {
	list := func(ctx context.Context, c *client.Client, namespace string) ([]client.Pending, error) {
		boxes, listErr := c.List(ctx, namespace)
		inbox, err := client.Inbox(ctx, boxes)
		return inbox, errors.Join(listErr, err)
	}
	return listCommand("requests", "List the requests for hosts and for approval that wait for a person", list, func(out io.Writer, p client.Pending) {
		for _, r := range p.Hosts {
			grant := p.Command(control.Order{Kind: control.OrderGrant, Hosts: []plan.Destination{r.Host}})
			fmt.Fprintf(out, "%s asks for %s, until %s\n", describeSandbox(p.Info), r.Host, r.Deadline.Format(time.RFC3339))
			fmt.Fprintln(out, "  |", printable.String(r.Reason))
			fmt.Fprintln(out, "  To grant it:", printable.Shell(grant))
		}
		if len(p.Approvals) > 0 {
			fmt.Fprintln(out, describeSandbox(p.Info), "waits for `paddock approve`:")
			showWaiting(out, p.Approvals)
		}
	})
}
