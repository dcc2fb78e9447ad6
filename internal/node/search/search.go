// Package search finds the records on one machine that match a filter, and lists its sandboxes.
//
// It reads a sealed record's index, which adds up the log's connections and requests by kind.
// It reads the log itself only where that cannot answer, as when a window of time starts in the
// middle of the task. So an index never changes an answer.
package search

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// parallelReads is how many records are read at a time, which leaves a node's other cores to its tasks.
const parallelReads = 4

// A Searcher reads the records of one host. It is safe for concurrent use.
type Searcher struct {
	Host sandbox.Host

	tails sync.Map // of running sandboxes, by their records' directories
}

// Search passes each source that matches to found, one at a time and in no order. It stops
// at found's first error. A record that cannot be read is an unproven match.
func (s *Searcher) Search(ctx context.Context, f records.Filter, sources []Source, found func(records.Match) error) error {
	defer s.forgetEnded()
	var mu sync.Mutex
	group, reading := errgroup.WithContext(ctx)
	for worker := range parallelReads {
		group.Go(func() error {
			for i := worker; i < len(sources) && reading.Err() == nil; i += parallelReads {
				match, ok := s.match(reading, f, sources[i])
				if !ok {
					continue
				}
				mu.Lock()
				err := found(match)
				mu.Unlock()
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	return cmp.Or(group.Wait(), context.Cause(ctx))
}

func (s *Searcher) match(ctx context.Context, f records.Filter, source Source) (records.Match, bool) {
	a, isIndexed := readIndex(source.index)
	if !isIndexed {
		a = describe(ctx, source)
	}
	subject := source.subject(a)
	labels := labelFit(f.Labels, subject, a.unknown != "")
	if labels == no || f.Running && !a.running || f.Namespace != "" && f.Namespace != subject.Namespace || a.Outcome != "" && !existed(f, a) {
		return records.Match{}, false
	}
	switch {
	case a.running:
		s.tail(source.Dir).read(source.Dir, &a)
	case !isIndexed:
		a.digest(source, source.storesIndex)
	}
	if !existed(f, a) {
		return records.Match{}, false
	}

	holds := slices.ContainsFunc(a.Credentials, func(name string) bool { return hasName(f.Credentials, name) })
	fresh := matcher{filter: f, holds: holds || a.unknown != ""}
	m := fresh
	for _, c := range a.Contacts {
		m.add(c)
	}
	if m.inexact {
		if isIndexed {
			a = describe(ctx, source)
		}
		m = fresh
		a.readAll(source.Dir, m.add)
	}
	if a.unread != "" && isGone(source.Dir) { // it has just expired
		return records.Match{}, false
	}

	m.Subject, m.Doubt = source.subject(a), cmp.Or(a.unread, m.Doubt)
	events := fitOf(f.AsksOfEvents(), !m.found && m.Doubt != "", m.found)
	if f.OrHolding && holds {
		events = yes
	}
	if labels == maybe {
		m.Doubt = a.unknown
	}
	m.Unproven = min(labels, events) == maybe
	return m.Match, events != no
}

// existed reports whether a sandbox did, at some time in the filter's window. One that died
// and has yet to be sealed may have run until a moment ago.
func existed(f records.Filter, a activity) bool {
	return overlaps(f, a.CreatedAt, cmp.Or(a.EndedAt, later(time.Now(), f.Since)))
}

func (s *Searcher) tail(dir string) *tail {
	t, _ := s.tails.LoadOrStore(dir, new(tail))
	return t.(*tail)
}

// forgetEnded drops what has been read of the sandboxes that have ended since.
func (s *Searcher) forgetEnded() {
	for dir := range s.tails.Range {
		if !hasLog(dir.(string)) || isSealed(dir.(string)) {
			s.tails.Delete(dir)
		}
	}
}
