package report

import (
	"fmt"
	"hash/maphash"
	"maps"
	"slices"
	"strings"
)

// The room of each list, in bytes of the page. Together they are 9 MiB.
const (
	eventRoom      = 2560 << 10
	attentionRoom  = 1536 << 10
	processRoom    = 1280 << 10
	fileRoom       = 1280 << 10
	hostRoom       = 768 << 10
	packageRoom    = 512 << 10
	patchRoom      = 384 << 10
	artifactRoom   = 384 << 10
	credentialRoom = 256 << 10
	flagRoom       = 256 << 10
)

// minRowSize is the least room that a row takes, since even an empty one costs memory.
const minRowSize = 128

// size is at least the length of the row's JSON, whatever its depth.
func (r Row) size() int {
	size := len(`{"c":[],"a":true,"d":99999},`)
	for _, cell := range r.Cells {
		size += len(`"",`) + len(cell)
		for i := range len(cell) {
			switch cell[i] {
			case '<', '>', '&':
				size += len(`u003c`)
			case '"', '\\':
				size++
			}
		}
	}
	return max(size, minRowSize)
}

// seeds are secret, so that a workload cannot make one name pass for another. They do not affect the page.
var seeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}

// groups are the hashes of the nested groups that a row is in, the widest first.
type groups [4]uint64

func groupsOf(names ...string) (g groups) {
	var path [len(g)]string
	for i, name := range names {
		path[i] = name
		g[i] = maphash.Comparable(seeds[0], path)
	}
	return g
}

// An entry is a row of a selection, with what is needed to bring it up to date.
type entry[State any] struct {
	row     Row
	state   State
	number  int // among all that were added, from 1
	groups  groups
	size    int
	leftOut bool
}

// A selection keeps as many rows as fit in a list's room. If some do not, the widest groups
// share the room equally, and so do the groups within each, so that a flood takes room only from
// rows like its own. The zero value is empty.
type selection[State any] struct {
	entries []*entry[State] // in order
	added   int
	size    int
}

// add returns a new entry, whose row the caller then sets.
func (s *selection[State]) add(g groups) *entry[State] {
	s.added++
	e := &entry[State]{number: s.added, groups: g}
	s.entries = append(s.entries, e)
	return e
}

// set gives a row to an entry that has not been left out. That may leave out any entry.
func (s *selection[State]) set(e *entry[State], row Row, room int) {
	size := row.size()
	s.size += size - e.size
	e.row, e.size = row, size
	if s.size > room+room/2 { // the slack makes trimming rare
		s.trim(room)
	}
}

func (s *selection[State]) trim(room int) {
	if s.size <= room {
		return
	}
	s.size = 0
	for _, e := range s.byPriority() {
		if s.size+e.size <= room {
			s.size += e.size
		} else {
			e.row, e.leftOut = Row{}, true
		}
	}
	s.entries = slices.DeleteFunc(s.entries, func(e *entry[State]) bool { return e.leftOut })
}

// byPriority is fair queueing. It starts with the earliest and the latest entries in turn. Then, from
// the narrowest groups to the widest, it sorts them by how much of their group is ahead of them.
func (s *selection[State]) byPriority() []*entry[State] {
	n := len(s.entries)
	queue, next := make([]*entry[State], n), make([]*entry[State], n)
	for i, e := range s.entries {
		queue[min(2*i, 2*(n-i)-1)] = e
	}
	ranks, ahead := make([]uint64, n), map[uint64]int{}
	for level := len(groups{}) - 1; level >= 0; level-- {
		clear(ahead)
		for i, e := range queue {
			ranks[i] = uint64(ahead[e.groups[level]])<<32 | uint64(i)
			ahead[e.groups[level]] += e.size
		}
		slices.Sort(ranks)
		for i, rank := range ranks {
			next[i] = queue[uint32(rank)]
		}
		queue, next = next, queue
	}
	return queue
}

// fill gives a list the rows that fit. Rest says where the others are.
func (s *selection[State]) fill(l List, room int, rest string) List {
	s.trim(room)
	for _, e := range s.entries {
		l.Rows = append(l.Rows, e.row)
	}
	l.noteOmission(s.added, rest)
	return l
}

func (l *List) noteOmission(total int, rest string) {
	if len(l.Rows) < total {
		l.Omission = fmt.Sprintf("This list leaves out %s of its %s rows, from the most common kinds. For all of them, %s",
			thousands(total-len(l.Rows)), thousands(total), rest)
	}
}

// shownBy is the end of an omission that the log makes up for.
func shownBy(filter string) string {
	return strings.TrimSpace("run: paddock audit show RECORD " + filter)
}

func thousands(n int) string {
	if n < 1000 {
		return fmt.Sprint(n)
	}
	return fmt.Sprintf("%s,%03d", thousands(n/1000), n%1000)
}

// A table is a selection with one row for each key. A key that was left out does not come back,
// so every row counts all of its key's events.
type table[State any] struct {
	selection[State]
	keys  keySet
	byKey map[digest]*entry[State]
}

// update has change make the key's row, unless that was left out.
func (t *table[State]) update(key digest, g groups, room int, change func(*State) Row) {
	if t.byKey == nil {
		t.byKey = map[digest]*entry[State]{}
	}
	isNew := t.keys.add(key)
	if isNew {
		t.byKey[key] = t.add(g)
	}
	if e := t.byKey[key]; e != nil && !e.leftOut {
		t.set(e, change(&e.state), room)
	}
	if len(t.byKey) > len(t.entries) {
		maps.DeleteFunc(t.byKey, func(_ digest, e *entry[State]) bool { return e.leftOut })
	}
}

// A digest stands for a key of any length. It has 75 bits, so the chance that any two of a
// million keys share one is below 1 in 10¹⁰.
type digest struct {
	bucket uint16 // 12 bits
	hash   uint64 // even
}

func digestOf[Key comparable](key Key) digest {
	return digest{uint16(maphash.Comparable(seeds[0], key) >> 52), maphash.Comparable(seeds[1], key) << 1}
}

// A keySet counts distinct keys, and those of them that are marked, in 8 bytes for each.
// A map would take four times that. The zero value is empty.
type keySet struct {
	buckets map[uint16][]uint64 // sorted hashes, which are odd if they are marked
	marked  int
}

func (s *keySet) add(key digest) (isNew bool) {
	bucket := s.buckets[key.bucket]
	i, _ := slices.BinarySearch(bucket, key.hash)
	if i < len(bucket) && bucket[i]&^1 == key.hash {
		return false
	}
	if s.buckets == nil {
		s.buckets = map[uint16][]uint64{}
	}
	s.buckets[key.bucket] = slices.Insert(bucket, i, key.hash)
	return true
}

// mark marks a key that has been added.
func (s *keySet) mark(key digest) {
	bucket := s.buckets[key.bucket]
	i, isUnmarked := slices.BinarySearch(bucket, key.hash)
	if isUnmarked {
		bucket[i]++
		s.marked++
	}
}
