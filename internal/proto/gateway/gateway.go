// Package gateway is the protocol between a gateway and its supervisor. The gateway calls
// and the supervisor serves.
package gateway

import (
	"net/http"
	"net/netip"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The descriptors with which a gateway starts.
const (
	SupervisorFD = 3 + iota
	TCPFD
	DNSFD
	SYNsFD
)

// The operations that a gateway calls on its supervisor. Each one that leads to
// an audit event returns only when the event is recorded, so the record is never
// behind what the workload has seen.
const (
	// OpHello is called once, before every other operation except OpLoadState.
	OpHello wire.Op[Hello, Rules] = "hello"
	// OpRoots follows its response with Stdout frames that hold the PEM
	// certificates against which upstreams are verified.
	OpRoots wire.Op[wire.None, wire.None] = "roots"
	// OpDial asks for a connection. The kernel lets the gateway connect to the
	// route's addresses until the stream is closed.
	OpDial wire.Op[Target, Route] = "dial"
	// OpRequest asks to forward an HTTP request. Each pending decision is followed
	// by another, unless the gateway withdraws by closing the stream. If the request is allowed,
	// the gateway sends Reports, and the supervisor answers each with a wire.None. Once the last
	// is answered, the gateway may send another Request on the same stream.
	OpRequest wire.Op[Request, RequestDecision] = "request"
	// OpWithdrawn is answered when the sandbox has lost a target, or its credential. The gateway
	// then resets every connection, tunnel and brokered session to that, and calls again.
	OpWithdrawn wire.Op[wire.None, Target] = "withdrawn"
	// OpAsk passes on the workload's request for a host, and is answered when that is granted.
	OpAsk wire.Op[Ask, string] = "ask"
	// OpDeny reports a denial that the gateway decided on by itself.
	OpDeny wire.Op[Denial, wire.None] = "deny"
	// OpMasked reports that a reply from the target had a secret in it.
	OpMasked wire.Op[Target, wire.None] = "masked"
	// OpGrow asks that the sandbox's memory limit be this much above the plan's, for the
	// gateway's connections. The size only rises, and is at most MaxExtraMemory.
	OpGrow wire.Op[plan.Size, wire.None] = "grow"
)

// MaxModelBody is the largest request to a model that a gateway reads, compressed or not.
const MaxModelBody = 64 * plan.MiB

// MaxExtraMemory is the most that a gateway may use beyond its share of the task's memory.
const MaxExtraMemory = 256 * plan.MiB

// Hello introduces a gateway.
type Hello struct {
	// CA is the DER certificate that signs what the gateway shows the workload.
	CA []byte
}

// Rules are the part of the plan that a gateway needs.
type Rules struct {
	Egress      plan.Egress
	Credentials []plan.Credential
}

// A Target is what the workload dialled: a name, or else an address.
type Target = plan.Endpoint

// A Route says how to reach a target, or why the gateway may not.
type Route struct {
	Refusal Refusal `json:",omitempty"`
	// Addrs are to be tried in order.
	Addrs []netip.AddrPort
	// Proxy is set if Addrs belong to a proxy, and not to the target.
	Proxy *Proxy `json:",omitempty"`
	// Inspect and Intercept are those of the supervisor's verdict, which knows of grants and of the current policy.
	Inspect   bool `json:",omitempty"`
	Intercept bool `json:",omitempty"`
}

// An Ask is a workload's request for a host, in its own words.
type Ask struct{ Host, Reason string }

// MaxAskReason is the most bytes that a workload may give as its reason.
const MaxAskReason = 500

// A Proxy is an HTTP server that opens tunnels on CONNECT.
type Proxy struct {
	Authorization string
}

// A Request describes an HTTP request.
type Request struct {
	Target Target
	Method string
	// Overrides are the methods that its headers ask the upstream to use instead.
	Overrides []string `json:",omitempty"`
	// Path is escaped, as the upstream will see it.
	Path string
	// TLS says that it will travel over verified TLS.
	TLS bool
	// RepoNameLookup says that the gateway itself asks GitHub for the name of a repository to
	// which an allowed request was redirected. The workload does not get the reply.
	RepoNameLookup bool `json:"Lookup,omitempty"`

	// Reserve is the most that a request to a model can use. Unbounded says that even that may not hold.
	Reserve   summary.ModelUsage `json:",omitzero"`
	Unbounded bool               `json:",omitempty"`
	// Unreadable says that its body could not be read, so it may use more than Reserve.
	Unreadable bool `json:",omitempty"`
	// Turn says that it is one response on the WebSocket that such a request has opened, and needs
	// no secret. Begun says that the upstream has started that response by itself.
	Turn  bool `json:",omitempty"`
	Begun bool `json:",omitempty"`

	// The rest is set only if the credential needs it, and is never recorded.

	Query string `json:",omitempty"`
	// Body is for an approver to read. It is only the start if Partial is set.
	Body    []byte      `json:",omitempty"`
	Partial bool        `json:",omitempty"`
	GraphQL *GraphQL    `json:",omitempty"`
	Push    *Push       `json:",omitempty"`
	AWS     *AWSRequest `json:",omitempty"`
}

// Methods lists every method that the upstream might take the request to have.
func (r Request) Methods() []string { return append([]string{r.Method}, r.Overrides...) }

// A Push lists the refs that a git push would change, and its options. A probe has neither.
type Push struct{ Refs, Options []string }

// GraphQL lists the mutations that a request may run. A query has none.
type GraphQL struct{ Mutations []string }

// An AWSRequest is the rest of what goes into an AWS signature.
type AWSRequest struct {
	Region, Service, PayloadHash string
	Header                       http.Header
}

// A RequestDecision lets one request through, or says why not.
type RequestDecision struct {
	// Pending says that the request waits for approval, or for other requests to be settled.
	Pending bool    `json:",omitempty"`
	Refusal Refusal `json:",omitempty"`
	// RetryAfter is set if the refusal will not last.
	RetryAfter time.Duration `json:",omitempty"`

	// These replace the request's own, unless they are empty. A header with no value is removed.
	Header      http.Header `json:",omitempty"`
	Host, Query string      `json:",omitempty"`
	// Secrets are the parts of those that must not reach the workload.
	Secrets []string `json:",omitempty"`
}

// A Report says what has come of an allowed request.
type Report struct {
	// Status is zero if the workload left before the reply.
	Status int
	// Usage is all that the request has used so far. It is Estimated until that is final.
	Usage summary.ModelUsage `json:",omitzero"`
	// Package is the release that the reply delivers, if any.
	Package summary.Package `json:",omitzero"`
	// Deferred says that the request has ended, and that its usage may come much later.
	Deferred bool `json:",omitempty"`
	// Withdrawn says that a turn has not taken place.
	Withdrawn bool `json:",omitempty"`
	// Fallback asks for the request that is to take this one's place, because of Outage. The supervisor
	// answers as it does to OpRequest, and the reports that follow are about that request.
	Fallback *Request `json:",omitempty"`
	Outage   string   `json:",omitempty"`
	// More is set in all but the last.
	More bool `json:",omitempty"`
}

// A Denial is one that the gateway decided on. Its target is zero if there was none.
type Denial struct {
	Target Target `json:",omitzero"`
	Code   plan.DenialCode
	Reason Refusal
}

// A Refusal is the text of a denial, which the workload is shown: why something is not
// allowed, and what would permit it. Any other error is a failure to do something allowed.
type Refusal string

func (r Refusal) Error() string { return string(r) }

// MaxNames is how many names a sandbox may look up before only the allowed ones resolve.
const MaxNames = 8192

// The operations by which a gateway reports traffic that needs no decision.
const (
	// OpLookup reports the first query for a name, before that is answered.
	OpLookup wire.Op[Lookup, wire.None] = "lookup"
	// OpClosed follows each OpDial that gave a route.
	OpClosed wire.Op[Closed, wire.None] = "closed"
	// OpFlush is answered when the sandbox ends. The gateway then reports the
	// connections that are still open as closed, and closes the stream.
	OpFlush wire.Op[wire.None, wire.None] = "settle"
)

// MaxLookups is how many names are recorded. One more is reported, so that the
// record can say that the list is not complete.
const MaxLookups = MaxNames

// A Lookup is a DNS question.
type Lookup struct{ Name, Type string }

// Closed describes one connection to an upstream.
type Closed struct {
	Target Target
	// Sent and Received are bytes of TCP payload, TLS included.
	Sent, Received int64
	Duration       time.Duration
	// Remark is empty for a connection that was made and has ended.
	Remark string `json:",omitempty"`
}

// The operations that carry a gateway's state, which is its CA and the addresses that it
// has given to names, to the gateways of its sandbox's clones. The supervisor does not parse it.
const (
	// OpLoadState follows its response with the saved state, if there is any, in Stdout frames.
	OpLoadState wire.Op[wire.None, wire.None] = "inherit"
	// OpSaveState is answered when the supervisor wants the state. The gateway then sends
	// it in Stdout frames, and calls again.
	OpSaveState wire.Op[wire.None, wire.None] = "bequeath"
)

// MaxStateSize is larger than the state of a gateway whose table of names is full.
const MaxStateSize = 8 << 20
