package control

import (
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// SetHeaders replaces the headers that a sandbox's owner has added to its HTTPS requests. They
// allow nothing, and only the supervisor's memory holds them.
const SetHeaders wire.Op[[]HeaderRule, wire.None] = "set-headers"

// A HeaderRule sets headers on the requests to a host. Only the first that matches applies.
type HeaderRule struct {
	// Host has ports.
	Host   plan.Destination  `json:"host"`
	Header map[string]string `json:"header"`
	// Secrets are the parts of the values that must not reach the workload, by their names.
	Secrets map[string]string `json:"secrets,omitempty"`
}

// reservedHeaders would change what a request is after it has been judged, or keep its reply from being read.
var reservedHeaders = []string{
	"host", "connection", "upgrade", "te", "trailer", "transfer-encoding", "content-length", "content-encoding", "expect",
	"accept-encoding", "range", "if-range", "sec-websocket-extensions",
	"x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url",
}

// Check refuses a rule whose headers cannot be sent. Its errors quote no value.
func (r HeaderRule) Check() error {
	for name, value := range r.Header {
		switch {
		case !httpguts.ValidHeaderFieldName(name):
			return wire.Invalid.Errorf("%.100q is not the name of a header", name)
		case slices.Contains(reservedHeaders, strings.ToLower(strings.ReplaceAll(name, "_", "-"))):
			return wire.Invalid.Errorf("a rule cannot set the header %s, on which the gateway's checks depend", name)
		case !httpguts.ValidHeaderFieldValue(value):
			return wire.Invalid.Errorf("the value of the header %.100s has a control character", name)
		}
	}
	return nil
}
