package record

import (
	"math"
	"strings"
	"testing"
)

func TestAFloodLeavesRoomForTheHost(t *testing.T) {
	dir := t.TempDir()
	log, err := OpenLog(dir)
	if err != nil {
		t.Fatal(err)
	}
	const flood = 3000
	name := strings.Repeat("x", 20<<10)
	for range flood {
		log.Add(Event{Type: TypeFile, Source: Guest, Path: name})
	}
	select {
	case <-log.Overflowed():
	default:
		t.Error("the overflow is not announced")
	}
	log.Add(Event{Type: TypeNet, Source: Host})
	for range 2 {
		log.Add(Event{Type: TypeLost, Source: Guest, Of: TypeSocket, Count: 1 << 63})
	}
	if err := log.End(new(Result)); err != nil {
		t.Fatal(err)
	}

	recorded, lost := map[Type]uint64{}, map[Type]uint64{}
	if _, err := Read(dir, func(e Event) {
		recorded[e.Type]++
		lost[e.Of] += e.Count
	}); err != nil {
		t.Fatal(err)
	}
	if lost[TypeFile] == 0 || recorded[TypeFile]+lost[TypeFile] != flood || lost[TypeSocket] != math.MaxUint64 ||
		recorded[TypeNet] != 1 || recorded[TypeLimit] != 1 {
		t.Errorf("recorded %v and lost %v", recorded, lost)
	}
}

func TestAGuestCannotReachTheHostsShares(t *testing.T) {
	// A guest's report of skipped probes names no type of event.
	skipped, tripwire := Event{Type: TypeLost, Source: Guest}, Event{Type: TypeTripwire, Source: Host}
	if quotaFor(skipped) == quotaFor(tripwire) {
		t.Errorf("a guest can fill the quota for %s", quotaFor(tripwire).name)
	}
}

func TestDenialsDoNotHideTheUseOfCredentials(t *testing.T) {
	dir := t.TempDir()
	log := must(OpenLog(dir))
	denial := Event{Type: TypeNet, Source: Host, Verdict: Deny, Host: strings.Repeat("x", 1<<20)}
	for size := int64(0); size <= quotaFor(denial).size; size += 1 << 20 {
		log.Add(denial)
	}
	log.Add(Event{Type: TypeApproval, Source: Host, Verdict: Allow})
	log.Add(Event{Type: TypeHTTP, Source: Host, Credential: "github"})
	if err := log.End(new(Result)); err != nil {
		t.Fatal(err)
	}
	recorded := map[Type]int{}
	must(Read(dir, func(e Event) { recorded[e.Type]++ }))
	if recorded[TypeLimit] != 1 || recorded[TypeApproval] != 1 || recorded[TypeHTTP] != 1 {
		t.Errorf("recorded %v", recorded)
	}
}

func TestRequestsDoNotHideAnApproval(t *testing.T) {
	if approval := quotaFor(Event{Type: TypeApproval, Source: Host}); approval == quotaFor(Event{Type: TypeHTTP, Source: Host}) {
		t.Errorf("a workload can fill the quota for %s before it asks", approval.name)
	}
}
