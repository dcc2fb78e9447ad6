// Package retention looks after the records of a Nomad node's tasks. It says where
// each belongs, hands it to each [Sink] as it grows, and removes it in the end.
//
// All that it knows is on disk, so that the plugin can die at any moment:
//
//	ALLOC/ID/        the record
//	ALLOC/ID.json    its Entry
//	ALLOC/ID.SINK    how much of it a sink has
package retention

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// entryVersion is the format of an entry, and of its sinks' bookmarks.
const entryVersion = 1

// A storedEntry is the content of ID.json.
type storedEntry struct {
	Version int `json:"version"`
	Entry
}

// An Entry says whose a record is.
type Entry struct {
	ID        string `json:"id"` // the sandbox's
	Namespace string `json:"namespace"`
	Job       string `json:"job"`
	Alloc     string `json:"alloc"`
	AllocDir  string `json:"alloc_dir"`
	Task      string `json:"task"`
	// Attempt counts the task's records from 1.
	Attempt int `json:"attempt"`
	// Dir is the record, which does not exist until its sandbox does.
	Dir string `json:"-"`
}

// Config describes an archive.
type Config struct {
	Dir string
	// KeepFor is how long after its end a record outlives its allocation.
	KeepFor time.Duration
	// MaxSize bounds the bytes of the records that have outlived their allocations.
	MaxSize int64
	// Sinks get every record, besides the allocation's own directory.
	Sinks []Sink
	// HasSandbox reports whether a sandbox exists, and so may yet write its record.
	HasSandbox func(id string) bool
	Log        hclog.Logger
}

// An Archive is safe for concurrent use, by one process at a time.
type Archive struct {
	config    Config
	exporters []*exporter // the first is the publisher's
	load      func()

	mu      sync.Mutex
	entries map[string]Entry      // by ID
	kept    map[string]keptRecord // those whose allocation is gone
	dropped int
}

// New has no effect on the host.
func New(config Config) *Archive {
	a := &Archive{config: config, entries: map[string]Entry{}, kept: map[string]keptRecord{}}
	for _, sink := range append([]Sink{publisher{}}, config.Sinks...) {
		a.exporters = append(a.exporters, &exporter{sink: sink, isFinal: a.isFinal, log: config.Log, pending: map[string]*delivery{}})
	}
	a.load = sync.OnceFunc(a.readEntries)
	return a
}

func (a *Archive) readEntries() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.removeDrafts()
	names, _ := fs.Glob(os.DirFS(a.config.Dir), "*/*.json") // the pattern is valid
	for _, name := range names {
		var e Entry
		data, err := os.ReadFile(filepath.Join(a.config.Dir, name))
		if err == nil {
			err = versioned.DecodeOptional(data, entryVersion, &e)
		}
		if err != nil {
			a.config.Log.Warn("leaving a record alone, as its entry cannot be read", "entry", name, "error", err)
			continue
		}
		e.Dir = filepath.Join(a.config.Dir, e.Alloc, e.ID)
		a.track(e)
	}
}

// track is called with the lock held.
func (a *Archive) track(e Entry) {
	a.entries[e.ID] = e
	for _, x := range a.exporters {
		x.add(e)
	}
}

// Reserve returns the directory for the record of an entry, whose Attempt and Dir
// it fills in. It can be repeated.
func (a *Archive) Reserve(e Entry) (dir string, err error) {
	a.load()
	a.mu.Lock()
	defer a.mu.Unlock()
	if known, ok := a.entries[e.ID]; ok {
		return known.Dir, nil
	}
	e.Attempt, e.Dir = 1, filepath.Join(a.config.Dir, e.Alloc, e.ID)
	for _, other := range a.entries {
		if other.Alloc == e.Alloc && other.Task == e.Task {
			e.Attempt = max(e.Attempt, other.Attempt+1)
		}
	}
	if err := os.MkdirAll(filepath.Dir(e.Dir), 0o700); err != nil {
		return "", err
	}
	if err := atomicfile.WriteJSON(e.Dir+".json", storedEntry{entryVersion, e}); err != nil {
		_ = os.Remove(filepath.Dir(e.Dir)) // unless it has other records
		return "", err
	}
	a.track(e)
	return e.Dir, nil
}

// Find returns the entry of a sandbox.
func (a *Archive) Find(id string) (Entry, bool) {
	a.load()
	a.mu.Lock()
	defer a.mu.Unlock()
	e, ok := a.entries[id]
	return e, ok
}

func (a *Archive) all() []Entry {
	a.load()
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.entries))
}

// Run delivers records until ctx ends. No sink waits for another.
func (a *Archive) Run(ctx context.Context) {
	a.load()
	var exporters sync.WaitGroup
	for _, x := range a.exporters {
		exporters.Go(func() { x.run(ctx) })
	}
	exporters.Wait()
}

// Publish brings the allocation's copy of a record up to date now, so that whoever
// hears of the task's start or end next can fetch it. A failure is left to Run.
func (a *Archive) Publish(ctx context.Context, id string) {
	a.load()
	a.exporters[0].deliver(ctx, id)
}

// isFinal reports whether a record will never change again.
func (a *Archive) isFinal(e Entry) bool {
	return !gone(filepath.Join(e.Dir, record.ResultFile)) || gone(e.AllocDir) && !a.config.HasSandbox(e.ID)
}

// Stats say how the archive is doing.
type Stats struct {
	// Pending and Failures are by sink: the records that it lacks some of, those of
	// running tasks included, and the deliveries that failed.
	Pending, Failures map[string]int
	// KeptBytes is the size of the records that have outlived their allocations.
	KeptBytes int64
	// Dropped counts the records that were removed for room before every sink had them.
	Dropped int
}

// Stats returns the figures of this moment, and the counts since New.
func (a *Archive) Stats() Stats {
	a.mu.Lock()
	defer a.mu.Unlock()
	s := Stats{Pending: map[string]int{}, Failures: map[string]int{}, Dropped: a.dropped}
	for _, x := range a.exporters {
		s.Pending[x.sink.Name()], s.Failures[x.sink.Name()] = len(x.ids()), int(x.failures.Load())
	}
	for _, r := range a.kept {
		s.KeptBytes += r.size
	}
	return s
}

func gone(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}
