package cli

import (
	"context"
	"errors"
	"fmt"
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
