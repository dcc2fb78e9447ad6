package records

import (
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Search answers with a JSON [Match] a line, with no limit on their number.
const Search wire.Download[Filter, Searched] = "search-records"

// Searched ends the answer to a search.
type Searched struct {
	// Unreadable counts the records that were left out because the node cannot tell whose they are.
	Unreadable int `json:"unreadable,omitempty"`
}

// A Filter chooses sandboxes. One matches if it has the namespace and all the labels, and
// if one of its connections or requests has a host, a credential, the verdict and a time that
// the filter asks for. A field that is empty asks for nothing. A filter that asks nothing of
// events but a time matches the sandboxes that existed then.
type Filter struct {
	Namespace string            `json:"namespace,omitempty"`
	Labels    map[string]string `json:"labels,omitempty"`
	// Hosts are read as the entries of a deny list are, so one without a port has every port.
	Hosts       []plan.Destination `json:"hosts,omitempty"`
	Credentials []string           `json:"credentials,omitempty"`
	// Verdict is "allow" or "deny".
	Verdict string `json:"verdict,omitempty"`
	// Since is inclusive, and Until is not.
	Since time.Time `json:"since,omitzero"`
	Until time.Time `json:"until,omitzero"`

	// Running leaves out the sandboxes that have ended.
	Running bool `json:"running,omitempty"`
	// OrHolding also matches a sandbox whose plan has one of Credentials, whatever its events.
	OrHolding bool `json:"or_holding,omitempty"`
}

// AsksOfEvents reports whether the filter names a host, a credential or a verdict.
func (f Filter) AsksOfEvents() bool {
	return len(f.Hosts) > 0 || len(f.Credentials) > 0 || f.Verdict != ""
}

// A Subject says whose a record is.
type Subject struct {
	ID        string `json:"id"` // the sandbox's
	Namespace string `json:"namespace"`
	// Job is the ID of its Nomad job, or else the sandbox's name, if it has one.
	Job string `json:"job,omitempty"`
	// Alloc, Task and Attempt are set on Nomad.
	Alloc   string `json:"alloc,omitempty"`
	Task    string `json:"task,omitempty"`
	Attempt int    `json:"attempt,omitempty"`
	// Record is what `paddock audit show` takes.
	Record string            `json:"record"`
	Labels map[string]string `json:"labels,omitempty"`

	CreatedAt time.Time `json:"created_at,omitzero"`
	// EndedAt and Outcome are set once the record is sealed.
	EndedAt time.Time `json:"ended_at,omitzero"`
	Outcome string    `json:"outcome,omitempty"`
	Running bool      `json:"running,omitempty"`
}

// A Match is a sandbox that a filter chose, with the totals of the events that it chose.
type Match struct {
	Subject
	// Allowed and Denied count connections and requests.
	Allowed int `json:"allowed"`
	Denied  int `json:"denied"`
	// First and Last are the times of the events, if there are any.
	First  time.Time            `json:"first,omitzero"`
	Last   time.Time            `json:"last,omitzero"`
	Models []summary.ModelTotal `json:"models,omitempty"`

	// Doubt says why the totals may be too low, if they may.
	Doubt string `json:"doubt,omitempty"`
	// Unproven says that nothing shows a match, but that Doubt leaves one possible.
	Unproven bool `json:"unproven,omitempty"`
}
