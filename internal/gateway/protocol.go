package gateway

import (
	"net/netip"

	"github.com/paddock-sandbox/paddock/internal/wire"
	"github.com/paddock-sandbox/paddock/policy"
)

// The operations that a gateway calls on its supervisor. Each one that leads to
// an audit event returns only when the event is recorded, so the record is never
// behind what the workload has seen.
const (
	// OpHello comes first, and once.
	OpHello wire.Op[Hello, Rules] = "hello"
	// OpRoots follows its response with Stdout frames that hold the PEM
	// certificates against which upstreams are verified.
	OpRoots wire.Op[wire.None, wire.None] = "roots"
	// OpDial asks for a connection. The kernel lets the gateway connect to the
	// route's addresses until the stream is closed.
	OpDial wire.Op[Target, Route] = "dial"
	// OpRequest asks to forward an intercepted request. After a grant the gateway
	// sends the reply's status, and the supervisor answers with a wire.None.
	OpRequest wire.Op[Request, Grant] = "request"
	// OpDeny reports a refusal that the gateway decided on by itself.
	OpDeny wire.Op[Denial, wire.None] = "deny"
)

// Hello introduces a gateway.
type Hello struct {
	// CA is the DER certificate that signs what the gateway shows the workload.
	CA []byte
}

// Rules are the part of the plan that a gateway needs.
type Rules struct {
	Egress      policy.Egress
	Credentials []policy.Credential
}

// A Target is what the workload dialled: a name, or else an address.
type Target = policy.Endpoint

// A Route says how to reach a target, or why the gateway may not.
type Route struct {
	Refusal Refusal `json:",omitempty"`
	// Addrs are to be tried in order.
	Addrs []netip.AddrPort
	// Proxy is set if Addrs belong to a proxy, and not to the target.
	Proxy *Proxy `json:",omitempty"`
}

// A Proxy is an HTTP server that opens tunnels on CONNECT.
type Proxy struct {
	Authorization string
}

// A Request describes an intercepted request, without its query or content.
type Request struct {
	Target Target
	Method string
	// Overrides are the methods that its headers ask the upstream to use instead.
	Overrides []string `json:",omitempty"`
	// Path is escaped, as the upstream will see it.
	Path string
	// TLS says that it will travel over verified TLS.
	TLS bool
}

// A Grant lets one request through, or says why not.
type Grant struct {
	Refusal Refusal `json:",omitempty"`
	// Header, unless empty, is to be set to Value.
	Header, Value string
	// Secret is the part of Value that must not reach the workload.
	Secret string
}

// A Denial is a refusal to be recorded. Its target is zero if there was none.
type Denial struct {
	Target Target `json:",omitzero"`
	Reason Refusal
}

// A Refusal says why something is not allowed, and what would permit it.
// Any other error is a failure to do something that is allowed.
type Refusal string

func (r Refusal) Error() string { return string(r) }
