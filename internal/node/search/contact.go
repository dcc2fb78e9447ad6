package search

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A contact is some connections or requests of one kind, which happened between two times.
type contact struct {
	kind
	Count int                `json:"n,omitempty"`
	Use   summary.ModelTotal `json:"use,omitzero"`
	From  time.Time          `json:"from"`
	To    time.Time          `json:"to"`
	// lasted marks a connection that was open for all that time.
	lasted bool
}

// A kind is what a filter can ask of an event, apart from its time.
type kind struct {
	Host       string `json:"host,omitempty"`
	Port       uint16 `json:"port,omitempty"`
	Credential string `json:"credential,omitempty"`
	Verdict    string `json:"verdict,omitempty"`
	// Lookup marks a name that was looked up, which has no port, credential or verdict.
	Lookup bool `json:"lookup,omitempty"`
	// Vague says why the fields that are empty may have been anything.
	Vague string `json:"vague,omitempty"`
}

// The reasons for which a contact is vague.
const (
	vagueLost     = "its log lacks some connections or requests"
	vagueMerged   = "its log counts some repeated events without their hosts or times"
	vagueUnsealed = "its supervisor died with a connection open"
	// vagueIndexed is only in an index. The log has the details.
	vagueIndexed = "too many to index"
)

// A reader turns the events of one log into contacts. The zero value is at the log's start.
type reader struct {
	offset      int64
	first, last time.Time
	ended       bool // the last event was the end
	closesLost  bool

	models  []string
	open    map[plan.Endpoint]openConnections
	logins  map[plan.Endpoint]string // the credential of the latest session
	tallied map[tally]time.Time
}

// openConnections are those to one endpoint, which has had some without a break since a time.
type openConnections struct {
	count int
	since time.Time
}

// A tally is what the log counts apart when it merges or drops events.
type tally struct {
	kind
	of     record.Type
	code   plan.DenialCode
	status int
	reason string
}

// advance passes on the contacts of the events that the log in dir has gained.
func (r *reader) advance(dir string, add func(contact)) (err error) {
	if r.open == nil {
		r.open, r.logins, r.tallied = map[plan.Endpoint]openConnections{}, map[plan.Endpoint]string{}, map[tally]time.Time{}
	}
	r.offset, err = record.Skim(record.Dir(dir), r.offset, func(e record.Event) {
		r.first, r.last, r.ended = cmp.Or(r.first, e.Time), e.Time, e.Type == record.TypeEnd
		if c, ok := r.contactOf(e); ok {
			add(c)
		}
	})
	return err
}

func isContact(t record.Type) bool {
	return t == record.TypeNet || t == record.TypeHTTP || t == record.TypeLogin
}

func (r *reader) contactOf(logged record.Event) (c contact, ok bool) {
	e, times := logged.Unmerged()
	at := plan.Endpoint{Host: plan.Host(e.Host), Port: e.Port}
	c = contact{kind: kind{Host: e.Host, Port: e.Port, Credential: e.Credential, Verdict: cmp.Or(e.Verdict, record.Allow)}, From: e.Time, To: e.Time}
	switch {
	case e.Type == record.TypeDNS && e.Host != "":
		c.kind = kind{Host: e.Host, Lookup: true}
		return c, true
	case e.Type == record.TypeLost:
		r.closesLost = r.closesLost || e.Of == record.TypeClose
		c.kind = kind{Vague: vagueLost}
		if isContact(e.Of) {
			c.From = r.sinceLast(tally{kind: c.kind, of: e.Of, reason: e.Reason}, e.Time)
		}
		return c, isContact(e.Of)
	case e.Type == record.TypeClose:
		r.countOpen(at, -times, e.Time)
		c.Credential, c.From, c.lasted = r.logins[at], e.Time.Add(-e.Duration), true
		return c, logged.Type == record.TypeClose
	case !isContact(e.Type):
		return c, false
	case e.Type == record.TypeLogin && c.Verdict == record.Allow:
		r.logins[at] = e.Credential
	case e.Type == record.TypeNet && c.Verdict == record.Allow && !strings.Contains(e.Reason, ", but "): // which says why none was opened
		r.countOpen(at, times, e.Time)
	}

	c.Count = times
	if logged.Type == record.TypeRepeat {
		if e.Host == "" {
			c.Vague = vagueMerged
		}
		c.From = r.sinceLast(tally{kind: c.kind, of: e.Type, code: e.Code, status: e.Status}, e.Time)
	}
	if e.ModelUse.Tokens() > 0 {
		c.Use.Model = r.modelName(e.ModelUse.Model)
		c.Use.Add(e.ModelUse)
	}
	return c, true
}

// sinceLast returns the earliest time of the events that a tally counts, which is when the log
// last had that tally.
func (r *reader) sinceLast(t tally, now time.Time) time.Time {
	since := cmp.Or(r.tallied[t], r.first)
	r.tallied[t] = now
	return since
}

func (r *reader) countOpen(at plan.Endpoint, change int, now time.Time) {
	open := r.open[at]
	open.count, open.since = open.count+change, cmp.Or(open.since, now)
	r.open[at] = open
	if open.count == 0 {
		delete(r.open, at)
	}
}

// modelName follows the rule of a result's totals, so that the two agree.
func (r *reader) modelName(name string) string {
	if name == "" || len(r.models) >= record.MaxModels && !slices.Contains(r.models, name) {
		name = record.OtherModels
	}
	if !slices.Contains(r.models, name) {
		r.models = append(r.models, name)
	}
	return name
}

// whileRunning passes on what a sandbox that runs has yet to log: its open connections, and
// more of the events that it only counts.
func (r *reader) whileRunning(now time.Time, add func(contact)) {
	r.stillOpen(now, "", add)
	for t, last := range r.tallied {
		t.Vague = cmp.Or(t.Vague, vagueMerged)
		add(contact{kind: t.kind, From: last, To: now})
	}
}

// afterEnd passes on the connections whose ends were not logged. A request is logged once it
// is answered, so a supervisor that died may have had one on any of them.
func (r *reader) afterEnd(died bool, add func(contact)) {
	if died || r.closesLost {
		r.stillOpen(r.last, "", add)
	}
	if died {
		r.stillOpen(r.last, vagueUnsealed, add)
	}
}

func (r *reader) stillOpen(until time.Time, vague string, add func(contact)) {
	for at, open := range r.open {
		if open.count > 0 {
			k := kind{Host: string(at.Host), Port: at.Port, Credential: r.logins[at], Verdict: record.Allow, Vague: vague}
			add(contact{kind: k, From: open.since, To: until, lasted: true})
		}
	}
}

// maxContacts is how many kinds of contact are kept apart for one record.
const maxContacts = 500

// contacts adds up those of each kind and model. The zero value has none.
type contacts struct {
	list  []contact
	index map[contactKey]int
}

type contactKey struct {
	kind
	model string
}

func (cs *contacts) add(c contact) {
	if _, known := cs.index[contactKey{c.kind, c.Use.Model}]; !known && len(cs.list) >= maxContacts && c.Vague == "" {
		c.kind = kind{Verdict: c.Verdict, Lookup: c.Lookup, Vague: vagueIndexed}
	}
	key := contactKey{c.kind, c.Use.Model}
	i, known := cs.index[key]
	if !known {
		if cs.index == nil {
			cs.index = map[contactKey]int{}
		}
		c.lasted = false // it may come to stand for several
		cs.index[key], cs.list = len(cs.list), append(cs.list, c)
		return
	}
	sum := &cs.list[i]
	sum.Count += c.Count
	sum.Use.Merge(c.Use)
	sum.From, sum.To = earlier(sum.From, c.From), later(sum.To, c.To)
}

// earlier takes the zero time for none.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
