package control

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The operations by which a running sandbox's access changes. Each answers once it has.
const (
	// Give is how an order reaches a Nomad node, which checks its signature and calls Obey.
	Give wire.Op[SignedOrder, wire.None] = "give-order"
	// Obey carries out an order. Only the node itself can call it.
	Obey wire.Op[CheckedOrder, wire.None] = "obey-order"
	// Permit says what the node's policy now permits. Only the node itself can call it.
	Permit wire.Op[plan.Permission, wire.None] = "permit"
	// SetNetwork replaces the owner's choice among the plan's hosts.
	SetNetwork wire.Op[plan.Network, wire.None] = "set-network"
	// HostRequests lists the workload's requests for hosts that wait for an operator, oldest first.
	HostRequests wire.Op[wire.None, []HostRequest] = "host-requests"
)

// An OrderKind says what an order does.
type OrderKind string

// The kinds of order.
const (
	// OrderQuarantine and OrderRevoke each make a [Hold].
	OrderQuarantine OrderKind = "quarantine"
	OrderRevoke     OrderKind = "revoke"
	// OrderRelease removes one hold.
	OrderRelease OrderKind = "release"
	// OrderGrant adds hosts for a time, and answers the requests for them.
	OrderGrant OrderKind = "grant"
	// OrderRefuse answers the requests for hosts, and adds none.
	OrderRefuse OrderKind = "refuse"
	// OrderSignIn makes the connection on which it came an operator's. That one's name is recorded
	// with a pause or a resumption, and it may read the files of a quarantined sandbox.
	OrderSignIn OrderKind = "sign-in"
)

// The limits on an order.
const (
	MaxOrderEntries = 64
	MaxReason       = 500
	MaxGrant        = 30 * plan.Day
)

// DefaultGrant is how long a grant lasts unless the operator says.
const DefaultGrant = time.Hour

// A Subject is the sandbox that an order is for.
type Subject struct {
	Sandbox   string `json:"sandbox"`
	Namespace string `json:"namespace"`
	// Job and Alloc are set on Nomad.
	Job   string `json:"job,omitempty"`
	Alloc string `json:"alloc,omitempty"`
	// Task is that of the sandbox's [plan.Payer], which its forks, set-up and verifiers share.
	Task string `json:"task,omitempty"`
}

// An Order is an operator's word to one sandbox.
type Order struct {
	Kind OrderKind `json:"kind"`
	Subject
	// Challenge is the sandbox's when the order was made. Each order changes it, so none works
	// twice or elsewhere. A release has none, since it names a hold that is never made again,
	// and neither has an order from root on the node.
	Challenge string `json:"challenge,omitempty"`
	// Hold is the ID of the hold to make or to remove.
	Hold        string             `json:"hold,omitempty"`
	Hosts       []plan.Destination `json:"hosts,omitempty"`
	Credentials []string           `json:"credentials,omitempty"`
	For         time.Duration      `json:"for_ns,omitempty"`
	Reason      string             `json:"reason,omitempty"`
}

// MakesHold reports whether the order lasts until it is released.
func (o Order) MakesHold() bool { return o.Kind == OrderQuarantine || o.Kind == OrderRevoke }

// NewHoldID returns an ID that no hold has had.
func NewHoldID() string { return strings.ToLower(rand.Text()[:16]) }

var holdIDSyntax = regexp.MustCompile(`^[a-z0-9]{16}$`)

// Check fails with [wire.Invalid] unless the order is well formed.
func (o Order) Check() error {
	switch {
	case !slices.Contains([]OrderKind{OrderQuarantine, OrderRevoke, OrderRelease, OrderGrant, OrderRefuse, OrderSignIn}, o.Kind):
		return wire.Invalid.Errorf("%.40q is not a kind of order", o.Kind)
	case len(o.Hosts)+len(o.Credentials) > MaxOrderEntries:
		return wire.Invalid.Errorf("an order names at most %d hosts and credentials", MaxOrderEntries)
	case len(o.Reason) > MaxReason:
		return wire.Invalid.Errorf("the reason is longer than the limit of %d bytes", MaxReason)
	case (o.MakesHold() || o.Kind == OrderRelease) && !holdIDSyntax.MatchString(o.Hold):
		return wire.Invalid.Errorf("%.40q is not the ID of a hold", o.Hold)
	case o.Kind == OrderRevoke && len(o.Hosts)+len(o.Credentials) == 0:
		return wire.Invalid.Errorf("name a host or a credential to revoke")
	case (o.Kind == OrderGrant || o.Kind == OrderRefuse) && len(o.Hosts) == 0:
		return wire.Invalid.Errorf("name a host to %s", o.Kind)
	case o.Kind == OrderGrant && (o.For < time.Second || o.For > MaxGrant):
		return wire.Invalid.Errorf("a grant lasts from 1s to %s", plan.FormatDuration(MaxGrant))
	}
	return nil
}

// String says what the order does, in one printable line.
func (o Order) String() string {
	words := []string{string(o.Kind)}
	for _, host := range o.Hosts {
		words = append(words, host.String())
	}
	for _, name := range o.Credentials {
		words = append(words, "credential", name)
	}
	if o.For > 0 {
		words = append(words, "for", plan.FormatDuration(o.For))
	}
	if o.Reason != "" {
		words = append(words, "("+o.Reason+")")
	}
	return printable.String(strings.Join(words, " "))
}

// Statement returns the exact text that is signed. No SSH login, SSHSIG message or approval starts as it does.
func (o Order) Statement() []byte {
	text, _ := json.Marshal(o) // it has nothing that could fail
	return fmt.Appendf(nil, "paddock order 1\n%s\n", text)
}

// Sign signs the order's statement.
func (o Order) Sign(key ssh.Signer) (SignedOrder, error) {
	signature, err := key.Sign(rand.Reader, o.Statement())
	if err != nil {
		return SignedOrder{}, fmt.Errorf("sign the order: %w", err)
	}
	return SignedOrder{Order: o, Signature: *signature}, nil
}

// A SignedOrder is an order as it travels through Nomad, which does not say who is calling.
type SignedOrder struct {
	Order     Order         `json:"order"`
	Signature ssh.Signature `json:"signature"`
}

// Verify finds the order's signer among the operators, whose keys are lines of authorized_keys.
func (s SignedOrder) Verify(operators map[string]string) (CheckedOrder, error) {
	if err := s.Order.Check(); err != nil {
		return CheckedOrder{}, err
	}
	if s.Order.Challenge == "" && s.Order.Kind != OrderRelease {
		return CheckedOrder{}, wire.Invalid.Errorf("the order has no challenge, so it could be given twice")
	}
	for _, name := range slices.Sorted(maps.Keys(operators)) {
		key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(operators[name]))
		if err == nil && key.Verify(s.Order.Statement(), &s.Signature) == nil {
			return CheckedOrder{Order: s.Order, By: name}, nil
		}
	}
	return CheckedOrder{}, wire.Denied.Errorf("the order is not signed by an operator: the node's policy must list your key in operators { keys = {...} }")
}

// A CheckedOrder is one whose authority the node has established.
type CheckedOrder struct {
	Order
	// By is the signer's name in the policy, or else names a user who is root on the node.
	By string `json:"by"`
}

// A Hold is a quarantine or a revocation. The node keeps it until an operator releases it, however
// its sandbox ends, and applies it to whatever starts in that one's place.
type Hold struct {
	CheckedOrder
	At time.Time `json:"at"`
	// Disk and RecordDir are the evidence of a quarantine, on the sandbox's own node.
	Disk      string `json:"disk,omitempty"`
	RecordDir string `json:"record_dir,omitempty"`
}

// Covers reports whether the hold applies to a sandbox, which is so if it shares a job or a task with the hold's own.
func (h Hold) Covers(s Subject) bool {
	sameJob, sameTask := h.Job != "" && h.Job == s.Job, h.Task != "" && h.Task == s.Task
	return h.Sandbox == s.Sandbox || h.Namespace == s.Namespace && (sameJob || sameTask)
}

// Refusal is the error for what the hold keeps from happening.
func (h Hold) Refusal() error {
	return wire.Denied.Errorf("%s ordered: %s, for %.100s; that holds until an operator runs `paddock release %s`",
		printable.String(h.By), h.Order, printable.String(cmp.Or(h.Job, h.Sandbox)), printable.Word(h.Hold))
}

// Answers reports whether a grant or a refusal is about a request.
func (o Order) Answers(r HostRequest) bool { return slices.ContainsFunc(o.Hosts, r.Host.Overlaps) }

// A Standing is what operators have done to a running sandbox.
type Standing struct {
	Subject
	// Challenge is for the next order.
	Challenge string  `json:"challenge"`
	Holds     []Hold  `json:"holds,omitempty"`
	Grants    []Grant `json:"grants,omitempty"`
	// Requests counts the requests for hosts, and Approvals those for approval, that are waiting.
	Requests  int `json:"requests,omitempty"`
	Approvals int `json:"approvals,omitempty"`
}

// A Grant is a host that a sandbox has for a time.
type Grant struct {
	Host  plan.Destination `json:"host"`
	By    string           `json:"by"`
	Until time.Time        `json:"until"`
}

// A HostRequest is a workload's request for a host.
type HostRequest struct {
	ID   string           `json:"id"`
	Host plan.Destination `json:"host"`
	// Reason is the workload's own text, as one printable line. It is a claim, and may be written to deceive.
	Reason   string    `json:"reason"`
	At       time.Time `json:"at"`
	Deadline time.Time `json:"deadline"`
}
