//go:build e2e && slow

// Package soak_test runs many tasks under a real Nomad and Vault while it breaks what
// they depend on, and holds each task's outcome against what its servers saw.
// docs/development.md describes it.
package soak_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

const (
	// waveSize is how many tasks run between two inspections of the host.
	waveSize = 200
	// groupSize is how many tasks are judged together. It is below Nomad's gc_max_allocs, so that
	// their logs are still there by then.
	groupSize = 40
	// parallel is how many tasks Nomad has at a time.
	parallel = 12
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestSoak(t *testing.T) {
	count, seed := setting(t, "PADDOCK_SOAK_TASKS", 2000), setting(t, "PADDOCK_SOAK_SEED", 1)
	w := newWorld(t)

	// Undisturbed, each kind must end as it means to. This also fills the caches.
	w.run(t, rehearsal(w.usual, w.strongest))
	if t.Failed() {
		t.FailNow()
	}
	base := w.baseline(t)

	began := time.Now()
	tasks := draw(rand.New(rand.NewPCG(uint64(seed), 0)), count, w.usual, w.strongest)
	done := 0
	for wave := range slices.Chunk(tasks, waveSize) {
		for group := range slices.Chunk(wave, groupSize) {
			w.run(t, group)
			w.collect(t)
		}
		w.checkIdle(t, base)
		done += len(wave)
		t.Logf("%d tasks after %s", done, time.Since(began).Round(time.Second))
	}
	took := time.Since(began).Round(time.Second)
	w.checkEnd(t, base, tasks)
	if len(w.blows) == 0 {
		t.Error("no fault landed: raise PADDOCK_SOAK_TASKS")
	}

	isolations, outcomes, faults := tally{}, tally{}, tally{}
	latest, collectedTwice, recovered := time.Duration(0), 0, 0
	for _, k := range tasks {
		isolations[string(k.isolation)]++
		outcomes[string(k.outcome())]++
		latest = max(latest, k.overrun())
		if k.recovered {
			recovered++
		}
		if k.collectedTwice {
			collectedTwice++
		}
	}
	for _, b := range w.blows {
		faults[string(b.fault)]++
	}
	t.Logf("%d tasks in %s, with seed %d\nisolations: %s\noutcomes:   %s\nfaults:     %s\noverrun:    at most %s after a deadline\nlogs:       %d with two collectors\nwork:       %d recovered from kept disks",
		count, took, seed, isolations, outcomes, faults, latest.Round(time.Millisecond), collectedTwice, recovered)
}

// run takes tasks to their ends, with their faults, and judges them.
func (w *world) run(t *testing.T, tasks []*task) {
	t.Helper()
	var running, striking errgroup.Group
	running.SetLimit(parallel)
	for _, k := range tasks {
		running.Go(func() error {
			defer close(k.over)
			if err := w.dispatch(k); err != nil {
				return err
			}
			striking.Go(func() error { return w.strike(t.Context(), k) })
			return w.await(t.Context(), k)
		})
	}
	runErr, strikeErr := running.Wait(), striking.Wait()
	must(t, strikeErr)
	must(t, runErr)
	for _, k := range tasks {
		if err := w.judge(t.Context(), k); err != nil {
			t.Errorf("%v\n%s", err, k)
		}
		if err := w.judgeWork(t, k); err != nil {
			t.Errorf("%v\n%s", err, k)
		}
	}
	w.removeKeptDisks(t, tasks)
}

type tally map[string]int

func (counts tally) String() string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprint(counts[name], " ", name))
	}
	return strings.Join(parts, ", ")
}

func setting(t *testing.T, name string, otherwise int) int {
	t.Helper()
	if os.Getenv(name) == "" {
		return otherwise
	}
	n, err := strconv.Atoi(os.Getenv(name))
	if err != nil || n < 1 {
		t.Fatalf("%s must be a positive number", name)
	}
	return n
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
