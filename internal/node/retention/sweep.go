package retention

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// A keptRecord is a record that has outlived its allocation.
type keptRecord struct {
	Entry
	ended time.Time
	size  int64
}

func measure(e Entry) keptRecord {
	r := keptRecord{Entry: e}
	// What cannot be read counts for nothing, and a record that was never made counts as the oldest.
	_ = filepath.WalkDir(e.Dir, func(_ string, d fs.DirEntry, err error) error {
		if err != nil {
			return nil
		}
		if info, err := d.Info(); err == nil && !d.IsDir() {
			r.size += info.Size()
			if info.ModTime().After(r.ended) {
				r.ended = info.ModTime()
			}
		}
		return nil
	})
	return r
}

// Sweep removes the records that are no longer wanted. One is wanted for as long as
// its allocation's directory exists. After that it stays until it is KeepFor old and
// every sink has it, unless MaxSize needs the room: then the oldest go first, and
// those that a sink still lacks go last. A later release's record is left alone.
func (s *Store) Sweep(now time.Time) error {
	kept := s.keptRecords()
	var total int64
	for _, r := range kept {
		total += r.size
	}
	var errs []error
	for _, evenIfPending := range []bool{false, true} {
		kept = slices.DeleteFunc(kept, func(r keptRecord) bool {
			pending := slices.ContainsFunc(s.exporters[1:], func(x *exporter) bool { return x.get(r.ID) != nil })
			expired := !pending && now.Sub(r.ended) >= s.config.KeepFor
			if !expired && (total <= s.config.MaxSize || pending && !evenIfPending) {
				return false
			}
			total -= r.size
			errs = append(errs, s.remove(r.Entry, pending))
			return true
		})
	}
	return errors.Join(errs...)
}

// removeDrafts removes what a plugin left that was killed in Reserve, before it stored the entry.
func (s *Store) removeDrafts() {
	drafts, _ := fs.Glob(os.DirFS(s.config.Dir), "*/.*.json.*") // the pattern is valid
	for _, name := range drafts {
		_ = os.Remove(filepath.Join(s.config.Dir, name))
	}
	allocs, _ := os.ReadDir(s.config.Dir) // there may be none yet
	for _, alloc := range allocs {
		_ = syscall.Rmdir(filepath.Join(s.config.Dir, alloc.Name())) // fails while it has records
	}
}

// keptRecords returns them all, oldest first.
func (s *Store) keptRecords() []keptRecord {
	for _, e := range s.all() {
		s.mu.Lock()
		_, known := s.kept[e.ID]
		s.mu.Unlock()
		if !known && gone(e.AllocDir) && s.isFinal(e) && !isNewer(e) {
			r := measure(e)
			s.mu.Lock()
			s.kept[e.ID] = r
			s.mu.Unlock()
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.kept), func(x, y keptRecord) int { return x.ended.Compare(y.ended) })
}

func isNewer(e Entry) bool {
	_, err := record.ReadResult(e.Dir)
	return errors.Is(err, versioned.ErrNewer)
}

// remove deletes the entry last, so that a removal that was cut short is taken up again.
func (s *Store) remove(e Entry, pending bool) error {
	for _, x := range s.exporters {
		x.forget(e.ID)
	}
	parent := filepath.Dir(e.Dir)
	files, _ := os.ReadDir(parent) // the operator may have removed it
	for _, file := range files {
		// A plugin that is killed as it writes leaves a draft, whose name starts with a dot.
		if id, kind, _ := strings.Cut(strings.TrimPrefix(file.Name(), "."), "."); id == e.ID && kind != "json" {
			if err := os.RemoveAll(filepath.Join(parent, file.Name())); err != nil {
				return err
			}
		}
	}
	if err := os.RemoveAll(e.Dir + ".json"); err != nil {
		return err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	_ = os.Remove(parent) // fails while it has other records
	delete(s.entries, e.ID)
	delete(s.kept, e.ID)
	if pending {
		s.dropped++
		s.config.Log.Error("removed a record that was not yet delivered, to keep within records.max_size", "record", e.Dir)
	}
	return nil
}
