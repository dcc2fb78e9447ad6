package record

import (
	"encoding/json"
	"math"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxTallies is how many kinds of event are counted apart. Further ones lose their details.
const maxTallies = 1024

// A tally stands for events of one kind that have no line of their own. It becomes a repeat
// event or a lost one.
type tally struct {
	tallyKind
	count          uint64
	sent, received int64
}

type tallyKind struct {
	as, of                            Type
	verdict, host, credential, reason string
	code                              plan.DenialCode
	port                              uint16
	status                            int
}

// repeatOf keeps what the totals of a sandbox's traffic are made from.
func repeatOf(e Event) tally {
	kind := tallyKind{as: TypeRepeat, of: e.Type, verdict: e.Verdict, code: e.Code, credential: e.Credential, status: e.Status}
	if e.Type != TypeSocket {
		kind.host, kind.port = e.Host, e.Port
	}
	return tally{kind, 1, e.Sent, e.Received}
}

func lossOf(e Event, reason string) tally {
	return tally{tallyKind: tallyKind{as: TypeLost, of: e.Type, reason: reason}, count: 1}
}

func (t tally) event() Event {
	return Event{
		Type: t.as, Source: Host, Of: t.of, Count: t.count, Verdict: t.verdict, Code: t.code, Reason: t.reason,
		Host: t.host, Port: t.port, Credential: t.credential, Status: t.status, Sent: t.sent, Received: t.received,
	}
}

// tallies are those that have yet to be written, the oldest first. The zero value has none.
type tallies struct {
	list  []tally
	index map[tallyKind]int
}

func (ts *tallies) add(t tally) {
	if _, known := ts.index[t.tallyKind]; !known && len(ts.list) >= maxTallies {
		t.tallyKind = tallyKind{as: t.as, of: t.of, verdict: t.verdict, code: t.code}
	}
	i, known := ts.index[t.tallyKind]
	if known {
		sum := &ts.list[i]
		sum.count, sum.sent, sum.received = addCounts(sum.count, t.count), sum.sent+t.sent, sum.received+t.received
		return
	}
	if ts.index == nil {
		ts.index = map[tallyKind]int{}
	}
	ts.index[t.tallyKind] = len(ts.list)
	ts.list = append(ts.list, t)
}

// drain passes each tally to write, and keeps those from the first that it fails on.
func (ts *tallies) drain(write func(Event) error) (err error) {
	pending := ts.list
	*ts = tallies{}
	for _, t := range pending {
		if err == nil {
			err = write(t.event())
		}
		if err != nil {
			ts.add(t)
		}
	}
	return err
}

// addCounts never wraps around, since a guest can claim any count.
func addCounts(a, b uint64) uint64 { return a + min(b, math.MaxUint64-a) }

// fingerprint is the same for an event and its repeats: the same deed, by the same command. It
// is zero for an event that is never merged, since it has figures of its own.
func fingerprint(e Event, command uint64) uint64 {
	if e.ModelUse != (summary.ModelUsage{}) || e.Type == TypeCounts {
		return 0
	}
	e.PID, e.PPID, e.Backend, e.Sent, e.Received, e.Duration = 0, 0, 0, 0, 0, 0
	text, _ := json.Marshal(e) // nothing in an event can fail
	return chain(command, string(text))
}

// Unmerged returns what a repeat event stands for, as far as it says, and how often that
// happened. Its byte counts are those of all the times together. Any other event stands for itself.
func (e Event) Unmerged() (original Event, times int) {
	if e.Type != TypeRepeat {
		return e, 1
	}
	times = int(min(e.Count, math.MaxInt32))
	e.Type, e.Of, e.Count = e.Of, "", 0
	return e, times
}
