package retention

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const (
	day = 24 * time.Hour
	// recordSize is a little more than each record of addRecords takes.
	recordSize = 1_200_000
)

// addRecords adds finished records, each as many days old as its name says. The rest of
// the name says what is special about it.
func addRecords(t *testing.T, s *Store, namespace, names string) {
	for id := range strings.FieldsSeq(names) {
		k := startTaskIn(t, s, namespace, id)
		content := make([]byte, 1<<20)
		rand.Read(content)
		must(t, os.WriteFile(filepath.Join(k.Dir, "large"), content, 0o600))
		var result record.Result
		switch id[1:] {
		case "work":
			result.Artifacts = []summary.File{{Path: "large", Size: 1 << 20}}
		case "partial":
			result.Omit("large", "it is on a kept disk")
		}
		k.endWith(result)
		if id[1:] == "damaged" {
			must(t, os.WriteFile(filepath.Join(k.Dir, record.AuditFile), []byte("not an event\n"), 0o600))
		}
		for _, part := range append(record.Parts(), "large") {
			must(t, os.Chtimes(filepath.Join(k.Dir, part), time.Time{}, time.Now().Add(-time.Duration(id[0]-'0')*day)))
		}
		if id[1:] != "pending" && len(s.exporters) > 1 {
			s.exporters[1].deliver(t.Context(), id)
		}
		if id[1:] != "live" {
			must(t, os.RemoveAll(k.AllocDir))
		}
	}
}

func recordsIn(t *testing.T, dir string) string {
	entries, err := os.ReadDir(dir)
	must(t, err)
	var names []string
	for _, entry := range entries {
		names = append(names, strings.TrimPrefix(entry.Name(), "alloc-"))
	}
	return strings.Join(names, " ")
}

func TestRetention(t *testing.T) {
	const all = "1 2work 3 4work 6partial 7damaged 8pending 9live"
	for name, c := range map[string]struct {
		sink    Sink
		keepFor time.Duration
		room    int64 // in records
		want    string
		full    bool
	}{
		"within both limits":              {&tape{keeps: WholeRecord}, 30 * day, 7, all, false},
		"by age, once delivered":          {&tape{keeps: WholeRecord}, 60 * time.Hour, 7, "1 2work 8pending 9live", false},
		"the oldest exported go for room": {&tape{keeps: WholeRecord}, 30 * day, 5, "1 2work 6partial 7damaged 8pending 9live", false},
		"and no others":                   {&tape{keeps: WholeRecord}, 30 * day, 1, "6partial 7damaged 8pending 9live", true},
		"events are no copy of work":      {&tape{keeps: Events}, 30 * day, 1, "2work 4work 6partial 7damaged 8pending 9live", true},
		"metrics are no copy":             {&tape{keeps: Nothing}, 30 * day, 1, all, true},
		"with no sink":                    {nil, 30 * day, 1, all, true},
	} {
		t.Run(name, func(t *testing.T) {
			config := testConfig(t)
			config.KeepFor, config.MaxSize = c.keepFor, c.room*recordSize
			if c.sink != nil {
				config.Sinks = []Sink{c.sink}
			}
			addRecords(t, New(config), "team", all)
			s := New(config)
			must(t, s.Sweep(time.Now()))
			if got, full := recordsIn(t, config.Dir), s.Stats().Full["team"]; got != c.want || full != c.full {
				t.Errorf("kept %q and is full: %t, want %q and %t", got, full, c.want, c.full)
			}
		})
	}
}

func TestEvidenceOutlastsEveryLimit(t *testing.T) {
	config := testConfig(t, &tape{keeps: WholeRecord})
	config.KeepFor, config.MaxSize = time.Hour, 0
	config.IsEvidence = func(dir string) bool { return filepath.Base(dir) == "2" }
	addRecords(t, New(config), "team", "1 2 3")
	must(t, New(config).Sweep(time.Now()))
	if got := recordsIn(t, config.Dir); got != "2" {
		t.Errorf("kept %q, want only the evidence", got)
	}
}

func TestOnlyAFullNamespaceIsRefused(t *testing.T) {
	config := testConfig(t, &tape{keeps: WholeRecord})
	config.KeepFor, config.MaxSize = 30*day, recordSize
	s := New(config)
	addRecords(t, s, "full", "1pending 2pending 3pending")
	addRecords(t, s, "other", "9")
	if err := s.CheckRoom("full"); !errors.Is(err, wire.Limit) || !strings.Contains(err.Error(), "records.max_size") {
		t.Errorf("the full namespace gets %v", err)
	}
	must(t, s.CheckRoom("other"))

	// An export and a removal by hand each make room, with no wait for a sweep.
	s.exporters[1].deliver(t.Context(), "2pending")
	must(t, os.RemoveAll(filepath.Join(config.Dir, "alloc-3pending")))
	must(t, s.CheckRoom("full"))
	if got, want := recordsIn(t, config.Dir), "1pending 9"; got != want {
		t.Errorf("kept %q, want %q", got, want)
	}
}
