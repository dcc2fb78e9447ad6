package record

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

const (
	// maxLosses is how many losses are listed with their reasons, which a guest can vary.
	maxLosses = 32
	// maxNamedLosses is how many of them a sentence names.
	maxNamedLosses = 5
	// maxLossText is how many characters of a type or a reason are kept.
	maxLossText = 1000
)

// A Loss is something that an audit log lacks.
type Loss struct {
	// Of is the type of the events, if it is known.
	Of Type `json:"of,omitempty"`
	// Count is zero if the number is unknown.
	Count uint64 `json:"count,omitempty"`
	// Truncated says that the events are in the log, with only a part of their text.
	Truncated bool   `json:"truncated,omitempty"`
	Reason    string `json:"reason,omitempty"`
}

func (l Loss) String() string {
	count, fate := "an unknown number of", "events were lost"
	if l.Count > 0 {
		count = strconv.FormatUint(l.Count, 10)
	}
	if l.Truncated {
		fate = "events were cut short"
	}
	if l.Count == 1 {
		fate = strings.Replace(fate, "events were", "event was", 1)
	}
	if l.Reason != "" {
		fate += " (" + l.Reason + ")"
	}
	return printable.String(words(count, string(l.Of), fate))
}

// Losses are all that an audit log lacks. A log with none is complete.
type Losses []Loss

// note takes the next event of a log into account.
func (ls *Losses) note(e Event) {
	switch {
	case e.Type == TypeLost:
		ls.add(Loss{Of: e.Of, Count: e.Count, Reason: e.Reason})
	case e.Type == TypeLimit && e.Limit == "dns":
		ls.add(Loss{Of: TypeDNS, Reason: e.Reason})
	case e.Truncated:
		ls.add(Loss{Of: e.Type, Count: 1, Truncated: true})
	}
}

func (ls *Losses) add(l Loss) {
	l.Of, l.Reason = Type(fmt.Sprintf("%.*s", maxLossText, l.Of)), fmt.Sprintf("%.*s", maxLossText, l.Reason)
	isSame := func(other Loss) bool {
		return other.Of == l.Of && other.Truncated == l.Truncated && other.Reason == l.Reason
	}
	if len(*ls) >= maxLosses && !slices.ContainsFunc(*ls, isSame) {
		l.Reason = ""
		if !slices.Contains(Types(), l.Of) {
			l.Of = ""
		}
	}
	if i := slices.IndexFunc(*ls, isSame); i >= 0 {
		(*ls)[i].Count = addCounts((*ls)[i].Count, l.Count)
	} else {
		*ls = append(*ls, l)
	}
}

// String returns a sentence that is safe for a terminal, or nothing if there are no losses.
func (ls Losses) String() string {
	if len(ls) == 0 {
		return ""
	}
	var parts []string
	for _, l := range ls[:min(len(ls), maxNamedLosses)] {
		parts = append(parts, l.String())
	}
	if len(ls) > maxNamedLosses {
		parts = append(parts, "and more")
	}
	return "the audit is incomplete: " + strings.Join(parts, ", ")
}
