// Package retention looks after the records of a Nomad node's tasks. It says where
// each belongs, hands it to each [Sink] as it grows, and removes it in the end.
//
// All that it knows is on disk, so that the plugin can die at any moment:
//
//	ALLOC/ID/        the record
//	ALLOC/ID.json    its Entry
//	ALLOC/ID.SINK    how much of it a sink has
//	ALLOC/ID.index   its index, which package search keeps
package retention

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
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

// An Entry names the Nomad task, and the attempt at it, that a record belongs to.
type Entry struct {
	ID        string `json:"id"` // the sandbox's
	Namespace string `json:"namespace"`
	Job       string `json:"job"`
	Alloc     string `json:"alloc"`
	AllocDir  string `json:"alloc_dir"`
	Task      string `json:"task"`
	// Unpublished keeps the record out of AllocDir, which then only says how long it is needed.
	Unpublished bool `json:"unpublished,omitempty"`
	// Attempt counts the task's records from 1.
	Attempt int `json:"attempt"`
	// Dir is the record, which does not exist until its sandbox does.
	Dir string `json:"-"`
}

// Config describes a record store.
type Config struct {
	Dir string
	// KeepFor is how long after its end a record outlives its allocation.
	KeepFor time.Duration
	// MaxSize is the room that each namespace has for records that have outlived their allocations.
	MaxSize int64
	// Sinks get every record, besides the allocation's own directory.
	Sinks []Sink
	// Caches get every record too, but none is kept for their sake.
	Caches []Sink
	// HasSandbox reports whether a sandbox exists, and so may yet write its record.
	HasSandbox func(id string) bool
	// IsEvidence, if set, reports whether a quarantine keeps the record in a directory.
	IsEvidence func(dir string) bool
	Log        hclog.Logger
}

// A Store holds a node's records. It is safe for concurrent use, by one process at a time.
type Store struct {
	config    Config
	exporters []*exporter // the publisher's, then the sinks', then the caches'
	load      func()
	// suffixes save reading a directory for each record that is removed. A worker's has thousands.
	suffixes []string

	sweeping sync.Mutex // held while records are measured or removed

	mu         sync.Mutex
	entries    map[string]Entry      // by ID; each is also in one of the next two
	unsettled  map[string]Entry      // those that may still have an allocation
	kept       map[string]keptRecord // those whose allocation is gone
	used       map[string]int64      // the size of the kept records, by namespace
	unreadable int                   // how many entries could not be loaded
}

// New has no effect on the host.
func New(config Config) *Store {
	s := &Store{config: config, entries: map[string]Entry{}, unsettled: map[string]Entry{}, kept: map[string]keptRecord{}, used: map[string]int64{}}
	for _, sink := range slices.Concat([]Sink{publisher{}}, config.Sinks, config.Caches) {
		s.exporters = append(s.exporters, &exporter{sink: sink, isFinal: s.isFinal, log: config.Log, pending: map[string]*delivery{}})
	}
	s.load = sync.OnceFunc(s.loadEntries)
	return s
}

func (s *Store) loadEntries() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removeDrafts()
	s.suffixes = s.findSuffixes()
	entries, errs := readEntries(s.config.Dir)
	for _, err := range errs {
		s.config.Log.Warn("leaving a record alone, as its entry cannot be read", "error", err)
	}
	s.unreadable = len(errs)
	for _, e := range entries {
		s.track(e)
	}
}

// ReadEntries returns the entries of the store in dir, which another process may be running. If
// some cannot be read, it returns the others with the error.
func ReadEntries(dir string) ([]Entry, error) {
	entries, errs := readEntries(dir)
	return entries, errors.Join(errs...)
}

func readEntries(dir string) (entries []Entry, errs []error) {
	if _, err := os.ReadDir(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, []error{err}
	}
	names, _ := fs.Glob(os.DirFS(dir), "*/*.json") // the pattern is valid
	for _, name := range names {
		var e Entry
		data, err := os.ReadFile(filepath.Join(dir, name))
		if err == nil {
			err = versioned.DecodeOptional(data, entryVersion, &e)
		}
		if err == nil {
			e.Dir = filepath.Join(dir, e.Alloc, e.ID)
			entries = append(entries, e)
		} else if !errors.Is(err, fs.ErrNotExist) { // or else it has just expired
			errs = append(errs, fmt.Errorf("read the entry %s: %w", name, err))
		}
	}
	return entries, errs
}

// track is called with the lock held.
func (s *Store) track(e Entry) {
	s.entries[e.ID], s.unsettled[e.ID] = e, e
	for _, x := range s.exporters {
		if _, publishes := x.sink.(publisher); !publishes || !e.Unpublished {
			x.add(e)
		}
	}
}

// Reserve returns the directory for the record of an entry, whose Attempt and Dir
// it fills in. It can be repeated.
func (s *Store) Reserve(e Entry) (dir string, err error) {
	s.load()
	s.mu.Lock()
	defer s.mu.Unlock()
	if known, ok := s.entries[e.ID]; ok {
		return known.Dir, nil
	}
	e.Attempt, e.Dir = 1, filepath.Join(s.config.Dir, e.Alloc, e.ID)
	for _, other := range s.entries {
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
	s.track(e)
	return e.Dir, nil
}

// Find returns the entry of a sandbox.
func (s *Store) Find(id string) (Entry, bool) {
	s.load()
	s.mu.Lock()
	defer s.mu.Unlock()
	e, ok := s.entries[id]
	return e, ok
}

// Select returns the entries that match, among those whose records exist.
func (s *Store) Select(match func(Entry) bool) (found []Entry) {
	s.load()
	s.mu.Lock()
	for _, e := range s.entries {
		if match(e) {
			found = append(found, e)
		}
	}
	s.mu.Unlock()
	return slices.DeleteFunc(found, func(e Entry) bool { return gone(filepath.Join(e.Dir, record.AuditFile)) })
}

// Run delivers records until ctx ends. No sink waits for another.
func (s *Store) Run(ctx context.Context) {
	s.load()
	var exporters sync.WaitGroup
	for _, x := range s.exporters {
		exporters.Go(func() { x.run(ctx) })
	}
	exporters.Wait()
}

// Publish brings the allocation's copy of a record up to date now, so that whoever
// hears of the task's start or end next can fetch it. A failure is left to Run.
func (s *Store) Publish(ctx context.Context, id string) {
	s.load()
	s.exporters[0].deliver(ctx, id)
}

// isFinal reports whether a record will never change again.
func (s *Store) isFinal(e Entry) bool {
	return !gone(filepath.Join(e.Dir, record.ResultFile)) || gone(e.AllocDir) && !s.config.HasSandbox(e.ID)
}

// Stats say how the record store is doing.
type Stats struct {
	// Pending and Failures are by sink: the records not yet fully delivered, those of
	// running tasks included, and the deliveries that failed.
	Pending, Failures map[string]int
	// KeptBytes is the size of the records that have outlived their allocations.
	KeptBytes int64
	// Full says of each namespace that has had such records whether it is over MaxSize.
	Full map[string]bool
	// Unreadable counts the records whose entries could not be read, and which are left alone.
	Unreadable int
}

// Stats returns the figures of this moment, and the counts since New.
func (s *Store) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := Stats{Pending: map[string]int{}, Failures: map[string]int{}, Full: map[string]bool{}, Unreadable: s.unreadable}
	for _, x := range s.exporters {
		stats.Pending[x.sink.Name()] = len(x.ids())
		stats.Failures[x.sink.Name()] = int(x.failures.Load())
	}
	for namespace, size := range s.used {
		stats.KeptBytes += size
		stats.Full[namespace] = size > s.config.MaxSize
	}
	return stats
}

func gone(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}
