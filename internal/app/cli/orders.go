package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// keyVariable names the file of an operator's key, in place of --key.
const keyVariable = "PADDOCK_OPERATOR_KEY"

// operatorOptions are the flags of commands that an operator signs.
type operatorOptions struct {
	clientOptions
	keyFile string
}

func (o *operatorOptions) declare(flags *pflag.FlagSet) {
	o.clientOptions.declare(flags)
	flags.StringVar(&o.keyFile, "key", "", "with --nomad, sign as an operator with the SSH key in `FILE` (default: $"+keyVariable+")")
}

// withKey calls use with the operator's key, or with nil if there is none or none is needed.
func (o *operatorOptions) withKey(use func(ssh.Signer) error) error {
	path := o.keyFile
	if path == "" {
		path = os.Getenv(keyVariable)
	}
	if !o.nomad || path == "" {
		return use(nil)
	}
	return client.WithSigner(path, use)
}

// use is [clientOptions.use] that first signs in, if the caller is an operator.
func (o *operatorOptions) use(ctx context.Context, ref string, work func(*client.Sandbox) error) error {
	return o.withKey(func(key ssh.Signer) error {
		return o.clientOptions.use(ctx, ref, func(box *client.Sandbox) error { return o.signedIn(ctx, box, key, work) })
	})
}

// useOrEvidence is like use, but on a cluster an operator also gets the disk of a sandbox that ended in quarantine.
func (o *operatorOptions) useOrEvidence(ctx context.Context, ref string, work func(*client.Sandbox) error) error {
	return o.withKey(func(key ssh.Signer) error {
		if key == nil {
			return o.use(ctx, ref, work)
		}
		c, err := o.open()
		if err != nil {
			return err
		}
		defer c.Close()
		box, err := c.Find(ctx, o.searchNamespace(), ref)
		if errors.Is(err, client.ErrNotFound) {
			box, err = c.FindEvidence(ctx, o.searchNamespace(), ref)
		}
		if err != nil {
			return err
		}
		return o.signedIn(ctx, box, key, work)
	})
}

func (o *operatorOptions) signedIn(ctx context.Context, box *client.Sandbox, key ssh.Signer, work func(*client.Sandbox) error) error {
	if key == nil && o.nomad {
		return work(box)
	}
	// A sandbox of an earlier release has no sign-in, and work says best that one has ended.
	if err := box.SignIn(ctx, key); err != nil && !errors.Is(err, wire.Unsupported) && !errors.Is(err, wire.Ended) {
		return fmt.Errorf("sign in to %s: %w", printable.String(box.Name), err)
	}
	return work(box)
}

// orderOptions are the flags of commands that give orders.
type orderOptions struct {
	operatorOptions
	reason string
	filter client.QueryText
	dryRun bool
}

func (o *orderOptions) declare(flags *pflag.FlagSet) {
	o.operatorOptions.declare(flags)
	flags.StringVar(&o.reason, "reason", "", "put `TEXT` in the record and the task's events")
}

// declareFilters adds the search's filters, which choose the sandboxes if none is named.
func (o *orderOptions) declareFilters(flags *pflag.FlagSet, host, credential string) {
	flags.StringArrayVar(&o.filter.Hosts, "host", nil, host)
	flags.StringArrayVar(&o.filter.Credentials, "credential", nil, credential)
	flags.StringArrayVar(&o.filter.Labels, "label", nil, "choose the sandboxes with the label `KEY=VALUE`")
	flags.StringVar(&o.filter.Verdict, "verdict", "", "choose by connections that got `VERDICT`, allow or deny")
	flags.StringVar(&o.filter.Since, "since", "", "choose by what happened since `WHEN`: an age such as 2h, a date or a time")
	flags.StringVar(&o.filter.Until, "until", "", "choose by what happened before `WHEN`")
	flags.BoolVar(&o.dryRun, "dry-run", false, "list the sandboxes, and give no order")
}

// withClient calls use with a client and, on a cluster, the key that an order needs.
func (o *orderOptions) withClient(use func(*client.Client, ssh.Signer) error) error {
	c, err := o.open()
	if err != nil {
		return err
	}
	defer c.Close()
	return o.withKey(func(key ssh.Signer) error {
		if o.nomad && key == nil && !o.dryRun {
			return client.ErrNoKey
		}
		return use(c, key)
	})
}

// choose returns the sandboxes that refs name, or else those that the filters match. It returns
// those that it finds even with an error, since an incident is no time to do nothing.
func (o *orderOptions) choose(ctx context.Context, c *client.Client, refs []string) (boxes []*client.Sandbox, err error) {
	if len(refs) == 0 {
		query, err := o.filter.Parse(o.searchNamespace(), time.Now())
		if err != nil {
			return nil, err
		}
		return c.Select(ctx, query)
	}
	for _, ref := range refs {
		box, findErr := c.Find(ctx, o.searchNamespace(), ref)
		err = errors.Join(err, findErr)
		if findErr == nil && !slices.ContainsFunc(boxes, func(b *client.Sandbox) bool { return b.ID == box.ID && b.Task == box.Task }) {
			boxes = append(boxes, box)
		}
	}
	return boxes, err
}

// give gives each order to each chosen sandbox, and prints a line for each that is carried out.
func (o *orderOptions) give(cmd *cobra.Command, refs []string, orders ...control.Order) error {
	ctx, out := cmd.Context(), cmd.OutOrStdout()
	return o.withClient(func(c *client.Client, key ssh.Signer) error {
		boxes, failure := o.choose(ctx, c, refs)
		if len(boxes) == 0 && failure == nil {
			say("no running sandbox matches")
			return exitStatus(exitNo)
		}
		if o.dryRun {
			for _, box := range boxes {
				fmt.Fprintln(out, describeSandbox(box.Info))
			}
			return failure
		}
		for _, order := range orders {
			order.Reason = o.reason
			errs, spreadErr := c.Give(ctx, boxes, order, key)
			passedOver := 0
			for i, err := range errs {
				switch {
				case err == nil:
					fmt.Fprintf(out, "%s: %s\n", describeSandbox(boxes[i].Info), order)
				case len(refs) == 0 && (errors.Is(err, wire.Ended) || errors.Is(err, wire.NotFound)): // it has nothing to take away
					passedOver++
				default:
					failure = errors.Join(failure, fmt.Errorf("%s %s: %w", order.Kind, describeSandbox(boxes[i].Info), err))
				}
			}
			if passedOver > 0 && passedOver == len(boxes) {
				failure = errors.Join(failure, fmt.Errorf("no sandbox took the order to %s: %w", order, errs[0]))
			}
			if errors.Is(spreadErr, client.ErrNoRecordServer) {
				say("only the sandbox's own node keeps its job from starting again: " + spreadErr.Error())
			} else {
				failure = errors.Join(failure, spreadErr)
			}
		}
		return failure
	})
}

func describeSandbox(i client.Info) string {
	if i.Node == "" {
		return printable.String(i.Name)
	}
	return printable.String(fmt.Sprintf("%s (%.8s/%s in %s)", i.Name, i.ID, i.Task, i.Namespace))
}

func parseHosts(entries []string) (hosts []plan.Destination, err error) {
	for _, entry := range entries {
		host, err := plan.ParseDestination(entry)
		if err != nil {
			return nil, err
		}
		hosts = append(hosts, host)
	}
	return hosts, nil
}

var errNamesAndFilters = errors.New("name the sandboxes or choose them with filters, but not both")

func quarantineCommand() *cobra.Command {
	var o orderOptions
	cmd := &cobra.Command{
		Use:   "quarantine [flags] [SANDBOX...]",
		Short: "Cut off and freeze sandboxes, and keep them as evidence until they are released",
		Long: `Cut off sandboxes' networks, revoke their Vault tokens, and freeze them with their clocks stopped.
Nothing but "paddock release" wakes one. If its job is stopped, its disk and its record are kept,
and the job does not start again. Without SANDBOX, the filters of "paddock audit search" choose.`,
		Example: "  paddock quarantine --nomad 5f3a --reason INC-42\n  paddock quarantine --nomad --credential github",
		RunE: func(cmd *cobra.Command, refs []string) error {
			switch {
			case len(refs) == 0 && o.filter.IsZero():
				return errors.New("name a sandbox, or choose some with a filter such as --credential")
			case len(refs) > 0 && !o.filter.IsZero():
				return errNamesAndFilters
			}
			return o.give(cmd, refs, control.Order{Kind: control.OrderQuarantine})
		},
	}
	o.declare(cmd.Flags())
	o.declareFilters(cmd.Flags(), "choose the sandboxes that have contacted `HOST`", "choose the sandboxes that have the credential `NAME`")
	return cmd
}

func revokeCommand() *cobra.Command {
	var o orderOptions
	cmd := &cobra.Command{
		Use:   "revoke [flags] [SANDBOX...] (--host HOST | --credential NAME)...",
		Short: "Take hosts or credentials away from running sandboxes",
		Long: `Take hosts or credentials away from running sandboxes, and from what later starts in their jobs,
until "paddock release" gives them back. Without SANDBOX, the filters of "paddock audit search"
choose, and --host and --credential are among them.`,
		Example: "  paddock revoke --nomad 5f3a --host paste.example.com\n  paddock revoke --nomad --credential github",
		RunE: func(cmd *cobra.Command, refs []string) error {
			hosts, err := parseHosts(o.filter.Hosts)
			if err != nil {
				return fmt.Errorf("--host: %w", err)
			}
			others := o.filter
			others.Hosts, others.Credentials = nil, nil
			if len(refs) > 0 && !others.IsZero() {
				return errNamesAndFilters
			}
			var orders []control.Order // one for each, so that each can be released by itself
			for _, host := range hosts {
				orders = append(orders, control.Order{Kind: control.OrderRevoke, Hosts: []plan.Destination{host}})
			}
			for _, name := range o.filter.Credentials {
				orders = append(orders, control.Order{Kind: control.OrderRevoke, Credentials: []string{strings.TrimSpace(name)}})
			}
			if len(orders) == 0 {
				return errors.New("say what to revoke, with --host or --credential")
			}
			return o.give(cmd, refs, orders...)
		},
	}
	o.declare(cmd.Flags())
	o.declareFilters(cmd.Flags(), "revoke `HOST`, on every port unless one is given", "revoke the credential `NAME`, with its hosts and its Vault leases")
	return cmd
}

func grantCommand() *cobra.Command {
	var (
		o      orderOptions
		length string
	)
	cmd := &cobra.Command{
		Use:   "grant [flags] SANDBOX HOST[:PORT]...",
		Short: "Let a running sandbox reach more hosts within its profile, for a time",
		Args:  cobra.MinimumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			order := control.Order{Kind: control.OrderGrant}
			order.For, err = plan.ParseDuration(length)
			if err != nil {
				return fmt.Errorf("--for: %w", err)
			}
			order.Hosts, err = parseHosts(args[1:])
			if err != nil {
				return err
			}
			return o.give(cmd, args[:1], order)
		},
	}
	o.declare(cmd.Flags())
	cmd.Flags().StringVar(&length, "for", plan.FormatDuration(control.DefaultGrant), "take the hosts back after `DURATION`")
	return cmd
}

func refuseCommand() *cobra.Command {
	var o orderOptions
	cmd := &cobra.Command{
		Use:   "refuse [flags] SANDBOX HOST[:PORT]...",
		Short: "Refuse a sandbox's requests for hosts",
		Args:  cobra.MinimumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			hosts, err := parseHosts(args[1:])
			if err != nil {
				return err
			}
			return o.give(cmd, args[:1], control.Order{Kind: control.OrderRefuse, Hosts: hosts})
		},
	}
	o.declare(cmd.Flags())
	return cmd
}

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
