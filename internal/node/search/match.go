package search

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A fit says whether something is what a filter asks for. That of several conditions is the least.
type fit int

const (
	no fit = iota
	maybe
	yes
)

// fitOf judges a field, which a filter may not ask about and a record may not know.
func fitOf(asked, unknown, matches bool) fit {
	switch {
	case !asked || matches && !unknown:
		return yes
	case unknown:
		return maybe
	}
	return no
}

// A matcher adds up the contacts of one sandbox that a filter chooses.
type matcher struct {
	filter records.Filter
	// holds says whether the sandbox has, or may have, one of the filter's credentials.
	holds bool

	records.Match
	found bool
	// inexact says that an index could not answer, and the log might.
	inexact bool
}

func (m *matcher) add(c contact) {
	what, when := m.kindFit(c.kind), m.timeFit(c)
	switch {
	case min(what, when) == no:
		return
	case min(what, when) == maybe:
		m.Doubt = cmp.Or(m.Doubt, c.Vague, vagueMerged)
		m.inexact = m.inexact || when == maybe || c.Vague == vagueIndexed
		return
	case c.Vague != "" && c.Count == 0: // there may have been any number, or none
		if c.Vague != vagueIndexed {
			m.Doubt = cmp.Or(m.Doubt, c.Vague)
		}
		m.addUse(c.Use)
		return
	}
	m.found = true
	m.First, m.Last = earlier(m.First, later(c.From, m.filter.Since)), later(m.Last, earlier(c.To, m.filter.Until))
	if c.Verdict == record.Deny {
		m.Denied += c.Count
	} else {
		m.Allowed += c.Count
	}
	m.addUse(c.Use)
}

func (m *matcher) addUse(use summary.ModelTotal) {
	if use.Model != "" {
		m.Models = summary.AddModelTotal(m.Models, use)
	}
}

func (m *matcher) kindFit(k kind) fit {
	f, vague := m.filter, k.Vague != ""
	if k.Lookup && (len(f.Hosts) == 0 || len(f.Credentials) > 0 || f.Verdict != "") {
		return no
	}
	isHost := slices.ContainsFunc(f.Hosts, func(d plan.Destination) bool {
		return d.Matches(plan.Host(k.Host), k.Port) && (!k.Lookup || !d.HasPorts())
	})
	return min(
		fitOf(len(f.Hosts) > 0, vague && k.Host == "", isHost),
		fitOf(len(f.Credentials) > 0, vague && k.Credential == "" && m.holds, hasName(f.Credentials, k.Credential)),
		fitOf(f.Verdict != "", k.Verdict == "", k.Verdict == f.Verdict),
	)
}

func hasName(names []string, name string) bool {
	return slices.ContainsFunc(names, func(other string) bool { return strings.EqualFold(name, other) })
}

func (m *matcher) timeFit(c contact) fit {
	switch {
	case !overlaps(m.filter, c.From, c.To):
		return no
	case c.lasted || overlaps(m.filter, c.From, c.From) && overlaps(m.filter, c.To, c.To):
		return yes
	}
	return maybe
}

// overlaps reports whether the filter's window has any moment from one time to another.
func overlaps(f records.Filter, from, to time.Time) bool {
	return !to.Before(f.Since) && (f.Until.IsZero() || from.Before(f.Until))
}

// labelFit judges a sandbox's labels, of which it may have more than are known.
func labelFit(wanted map[string]string, s records.Subject, hasMore bool) fit {
	least := yes
	for name, value := range wanted {
		has := record.Label(s.Labels, name)
		least = min(least, fitOf(true, hasMore && has == "", has == value))
	}
	return least
}
