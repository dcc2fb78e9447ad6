package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// orderAttempts is how often an order is made anew when another operator's has come first.
const orderAttempts = 3

// ErrNoKey is the error of an order to a cluster that has no key to sign it.
var ErrNoKey = wire.Denied.Errorf("on a cluster an order must be signed: add --key with an SSH key that the policy lists, such as ~/.ssh/id_ed25519")

// An Orderer is a backend that takes operators' orders. On a cluster they are signed with a
// key. On this machine being root is enough, and the key is ignored.
type Orderer interface {
	// DialForOrders is like [Backend.Dial], and may reach a sandbox that Dial does not, such as a trial's.
	DialForOrders(ctx context.Context, box Info) (*wire.Client, error)
	// Deliver gives a complete order to the sandbox at the end of conn, which is nil for the release
	// of one that has ended. It returns the order as the other nodes need it.
	Deliver(ctx context.Context, conn *wire.Client, order control.Order, key ssh.Signer) (control.SignedOrder, error)
	// Spread passes on orders that have been delivered to all nodes.
	Spread(ctx context.Context, orders []control.SignedOrder) error
	Holds(ctx context.Context, namespace string) ([]control.Hold, error)
}

func (c *Client) orderer() (Orderer, error) {
	orderer, ok := c.backend.(Orderer)
	if !ok {
		return nil, wire.Unsupported.Errorf("no orders are taken here")
	}
	return orderer, nil
}

// Give gives one order to each of some sandboxes at once. The order needs only its Kind, and those
// of Hosts, Credentials, For and Reason that apply. For a release, use [Client.Release].
//
// It returns each sandbox's error, and then one for the nodes that have not heard of the new
// holds, and so could still start those sandboxes' jobs.
func (c *Client) Give(ctx context.Context, boxes []*Sandbox, order control.Order, key ssh.Signer) (errs []error, spreadErr error) {
	errs = make([]error, len(boxes))
	given := make([]control.SignedOrder, len(boxes))
	var group errgroup.Group
	group.SetLimit(maxDials)
	for i, box := range boxes {
		group.Go(func() error {
			errs[i] = box.withOrderConnection(ctx, func(o Orderer, conn *wire.Client) (err error) {
				given[i], err = deliver(ctx, o, conn, order, key)
				return err
			})
			return nil
		})
	}
	_ = group.Wait() // errs has the errors
	given = slices.DeleteFunc(given, func(s control.SignedOrder) bool { return !s.Order.MakesHold() })
	if len(given) == 0 {
		return errs, nil
	}
	return errs, c.backend.(Orderer).Spread(ctx, given)
}

// Give is [Client.Give] for one sandbox.
func (s *Sandbox) Give(ctx context.Context, order control.Order, key ssh.Signer) error {
	errs, spreadErr := s.client.Give(ctx, []*Sandbox{s}, order, key)
	return errors.Join(errs[0], spreadErr)
}

// SignIn makes the handle's current connection an operator's: see [control.OrderSignIn].
func (s *Sandbox) SignIn(ctx context.Context, key ssh.Signer) error {
	orderer, err := s.client.orderer()
	if err != nil {
		return err
	}
	conn, err := s.Connect(ctx)
	if err == nil {
		_, err = deliver(ctx, orderer, conn, control.Order{Kind: control.OrderSignIn}, key)
	}
	return err
}

// Prepare completes an order for the sandbox as it is now, and does not give it. Its
// [control.Order.Statement] is the text to sign.
func (s *Sandbox) Prepare(ctx context.Context, order control.Order) (prepared control.Order, err error) {
	err = s.withOrderConnection(ctx, func(_ Orderer, conn *wire.Client) error {
		prepared, err = prepare(ctx, conn, order)
		return err
	})
	return prepared, err
}

func (s *Sandbox) withOrderConnection(ctx context.Context, use func(Orderer, *wire.Client) error) error {
	orderer, err := s.client.orderer()
	if err != nil {
		return err
	}
	dialCtx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := orderer.DialForOrders(dialCtx, s.Info)
	if err != nil {
		return err
	}
	defer conn.Close()
	return use(orderer, conn)
}

func standingOf(ctx context.Context, conn *wire.Client) (control.Standing, error) {
	d, err := control.Describe.Call(ctx, conn, wire.None{})
	if err == nil && d.Standing.Challenge == "" {
		err = wire.Unsupported.Errorf("it takes no orders: either an earlier release started it, or it is a batch's worker, " +
			"whose trial is reached only through the record server of an operators' namespace")
	}
	return d.Standing, err
}

func prepare(ctx context.Context, conn *wire.Client, order control.Order) (control.Order, error) {
	standing, err := standingOf(ctx, conn)
	if err != nil {
		return order, err
	}
	order.Subject, order.Challenge = standing.Subject, standing.Challenge
	if order.MakesHold() {
		order.Hold = control.NewHoldID()
	}
	return order, order.Check()
}

func deliver(ctx context.Context, o Orderer, conn *wire.Client, order control.Order, key ssh.Signer) (control.SignedOrder, error) {
	for attempt := 1; ; attempt++ {
		prepared, err := prepare(ctx, conn, order)
		if err != nil {
			return control.SignedOrder{}, err
		}
		given, err := o.Deliver(ctx, conn, prepared, key)
		if !errors.Is(err, wire.Conflict) || attempt == orderAttempts {
			return given, err
		}
	}
}

// A Hold is a quarantine or a revocation that has not been released.
type Hold struct {
	control.Hold
	// box is a running sandbox under it, if one is known.
	box *Sandbox
}

// Holds returns the holds of a namespace or, if that is empty, of all, oldest first. They include
// those whose sandboxes have ended. If some node does not answer, it returns the others with the error.
func (c *Client) Holds(ctx context.Context, namespace string) (holds []Hold, err error) {
	orderer, err := c.orderer()
	if err != nil {
		return nil, err
	}
	found, err := orderer.Holds(ctx, namespace)
	return mergeHolds(found), err
}

// mergeHolds keeps one of the nodes' copies of each hold, oldest first. It prefers the copy that
// names the evidence, which is not the oldest if another node's clock is behind.
func mergeHolds(copies []control.Hold) (holds []Hold) {
	slices.SortFunc(copies, func(a, b control.Hold) int { return a.At.Compare(b.At) })
	for _, h := range copies {
		if i := slices.IndexFunc(holds, func(known Hold) bool { return known.Hold.Hold == h.Hold }); i < 0 {
			holds = append(holds, Hold{Hold: h})
		} else if h.Disk != "" {
			holds[i].Hold = h
		}
	}
	return holds
}

// FindHolds returns the holds on the sandbox that [Client.Find] finds for ref. If that has none, it
// returns those whose own ID, job, allocation or sandbox ref names, since their sandboxes may have ended.
func (c *Client) FindHolds(ctx context.Context, namespace, ref string) (holds []Hold, err error) {
	box, err := c.Find(ctx, namespace, ref)
	if err == nil {
		holds, _ = box.Holds(ctx) // it may be ending, and then its node knows
	} else if !errors.Is(err, ErrNotFound) {
		return nil, err
	}
	if len(holds) > 0 {
		return holds, nil
	}
	named, _, _ := c.Named(ctx, namespace, ref) // nil unless a client started it
	all, err := c.Holds(ctx, namespace)
	id, _, _ := strings.Cut(ref, "/")
	for _, h := range all {
		byID := abbreviates(id, h.Alloc) || abbreviates(id, h.Sandbox)
		if byID || h.Hold.Hold == ref || h.Job != "" && h.Job == ref || named != nil && named.ID == h.Sandbox {
			holds = append(holds, h)
		}
	}
	return holds, err
}

// FindEvidence returns a handle on the files of a Nomad task that ended in quarantine, given what
// [Client.FindHolds] takes. Once an operator has signed in, it is good for Diff and for reading files.
func (c *Client) FindEvidence(ctx context.Context, namespace, ref string) (*Sandbox, error) {
	holds, err := c.FindHolds(ctx, namespace, ref)
	holds = slices.DeleteFunc(holds, func(h Hold) bool { return h.Disk == "" })
	if len(holds) == 0 {
		return nil, errors.Join(notFound(ref), err)
	}
	h := holds[0]
	if i := slices.IndexFunc(holds, func(other Hold) bool { return other.Disk != h.Disk }); i >= 0 {
		return nil, fmt.Errorf("%.100s has the evidence of several sandboxes, such as in the holds %s and %s; name one hold", ref, h.Hold.Hold, holds[i].Hold.Hold)
	}
	disk, err := c.FindKeptDisk(ctx, h.Namespace, h.Disk)
	if err != nil {
		return nil, err
	}
	return c.Sandbox(Info{ID: h.Alloc, Name: h.Job, Namespace: h.Namespace, Node: disk.Node, NodeName: disk.NodeName, evidence: h.Disk}), nil
}

// Holds returns the holds that the sandbox is under.
func (s *Sandbox) Holds(ctx context.Context) (holds []Hold, err error) {
	err = s.withOrderConnection(ctx, func(_ Orderer, conn *wire.Client) error {
		standing, err := standingOf(ctx, conn)
		for _, h := range standing.Holds {
			holds = append(holds, Hold{h, s})
		}
		return err
	})
	return holds, err
}

// Release removes a hold from every node, and so undoes its order.
func (c *Client) Release(ctx context.Context, hold Hold, reason string, key ssh.Signer) error {
	orderer, err := c.orderer()
	if err != nil {
		return err
	}
	order := control.Order{Kind: control.OrderRelease, Subject: hold.Subject, Hold: hold.Hold.Hold, Reason: reason}
	if err := order.Check(); err != nil {
		return err
	}
	var given control.SignedOrder
	give := func(o Orderer, conn *wire.Client) (err error) {
		given, err = o.Deliver(ctx, conn, order, key)
		return err
	}
	if hold.box != nil {
		err = hold.box.withOrderConnection(ctx, give)
	} else {
		err = give(orderer, nil)
	}
	if err != nil {
		return err
	}
	return orderer.Spread(ctx, []control.SignedOrder{given})
}

// Command returns the command line that gives an order to the sandbox, for a caller that cannot sign.
// Quote it with printable.Shell.
func (i Info) Command(order control.Order) []string {
	argv := []string{"paddock", string(order.Kind)}
	if i.Node != "" {
		argv = append(argv, "--nomad", "--namespace", i.Namespace)
	}
	if order.For > 0 {
		argv = append(argv, "--for", plan.FormatDuration(order.For))
	}
	if order.Reason != "" {
		argv = append(argv, "--reason="+order.Reason)
	}
	if (order.Kind == control.OrderGrant || order.Kind == control.OrderRefuse) && slices.ContainsFunc(order.Hosts, looksLikeFlag) {
		argv = append(argv, "--")
	}
	argv = append(argv, i.Ref())
	for _, host := range order.Hosts {
		if order.Kind == control.OrderRevoke || order.Kind == control.OrderRelease {
			argv = append(argv, "--host")
		}
		argv = append(argv, host.String())
	}
	for _, name := range order.Credentials {
		argv = append(argv, "--credential", name)
	}
	return argv
}

func looksLikeFlag(host plan.Destination) bool { return strings.HasPrefix(host.String(), "-") }

// SetNetwork opens and closes hosts within the sandbox's plan. It is for the owner, and needs no key.
func (s *Sandbox) SetNetwork(ctx context.Context, n plan.Network) error {
	_, err := call(ctx, s, control.SetNetwork, n)
	return err
}

// HostRequests lists the workload's requests for hosts that wait for a grant or a refusal.
func (s *Sandbox) HostRequests(ctx context.Context) ([]control.HostRequest, error) {
	return call(ctx, s, control.HostRequests, wire.None{})
}

// Pending is all that one sandbox has waiting for a person.
type Pending struct {
	Info
	Hosts     []control.HostRequest     `json:"hosts,omitempty"`
	Approvals []control.ApprovalRequest `json:"approvals,omitempty"`
}

// Inbox asks sandboxes what they have waiting, and leaves out those that have nothing. If some do
// not answer, it returns the others with the error. A caller that already has their descriptions
// need only ask those whose [control.Standing] counts a request.
func Inbox(ctx context.Context, boxes []*Sandbox) ([]Pending, error) {
	inbox, errs := make([]Pending, len(boxes)), make([]error, len(boxes))
	var group errgroup.Group
	group.SetLimit(parallelStatuses)
	for i, box := range boxes {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, statusTimeout)
			defer cancel()
			defer box.Disconnect()
			hosts, err := box.HostRequests(ctx)
			inbox[i] = Pending{Info: box.Info, Hosts: hosts}
			if err == nil {
				inbox[i].Approvals, err = box.Approvals(ctx)
			}
			if err != nil && !errors.Is(err, wire.Ended) && !errors.Is(err, wire.Unsupported) {
				errs[i] = fmt.Errorf("ask %s: %w", box.Name, err)
			}
			return nil
		})
	}
	_ = group.Wait() // errs has the errors
	return slices.DeleteFunc(inbox, func(p Pending) bool { return len(p.Hosts)+len(p.Approvals) == 0 }), errors.Join(errs...)
}
