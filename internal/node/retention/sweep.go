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

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A keptRecord is a record that has outlived its allocation.
type keptRecord struct {
	Entry
	ended time.Time
	size  int64 // on the disk
	// needs is what a sink must keep of it for the record to count as exported.
	needs Coverage
}

// measure returns false for a later release's record, which is left alone.
func measure(e Entry) (keptRecord, bool) {
	r := keptRecord{Entry: e, needs: WholeRecord}
	switch result, err := record.ReadResult(e.Dir); {
	case errors.Is(err, versioned.ErrNewer):
		return r, false
	case len(result.Omitted) > 0:
		r.needs = unexportable
	case err == nil && !result.HasWork():
		r.needs = Events
	}
	// What cannot be read counts for nothing, and a record that was never made counts as the oldest.
	_ = filepath.Walk(e.Dir, func(_ string, info fs.FileInfo, err error) error {
		if err != nil {
			return nil
		}
		r.size += info.Sys().(*syscall.Stat_t).Blocks * 512
		if !info.IsDir() && info.ModTime().After(r.ended) {
			r.ended = info.ModTime()
		}
		return nil
	})
	return r, true
}

// Sweep removes the records that are no longer wanted. One is wanted for as long as its
// allocation's directory exists, and after that until it is KeepFor old and every sink has
// it. In a namespace that is over MaxSize, exported records go sooner, the oldest first.
// No other record is ever removed for room.
func (s *Store) Sweep(now time.Time) error {
	s.sweeping.Lock()
	defer s.sweeping.Unlock()
	s.settle()
	return s.sweep(now, func(keptRecord) bool { return true })
}

// CheckRoom returns a [wire.Limit] error if a namespace is over MaxSize even after a sweep.
func (s *Store) CheckRoom(namespace string) error {
	s.sweeping.Lock()
	defer s.sweeping.Unlock()
	s.settle()
	if !s.isFull(namespace) {
		return nil
	}
	if err := s.sweep(time.Now(), func(r keptRecord) bool { return r.Namespace == namespace }); err != nil {
		s.config.Log.Warn("could not remove a record", "error", err)
	}
	if !s.isFull(namespace) {
		return nil
	}
	return wire.Limit.Errorf("namespace %q has no room for another record on this node: those that are not exported take more than records.max_size, %s, "+
		"and none is deleted before it expires. The operator can export them with records.s3, remove some, or raise the limit", namespace, plan.Size(s.config.MaxSize))
}

func (s *Store) isFull(namespace string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.used[namespace] > s.config.MaxSize
}

// sweep is [Store.Sweep] for the records that match.
func (s *Store) sweep(now time.Time, match func(keptRecord) bool) error {
	s.mu.Lock()
	kept := slices.DeleteFunc(slices.Collect(maps.Values(s.kept)), func(r keptRecord) bool { return !match(r) })
	s.mu.Unlock()
	slices.SortFunc(kept, func(x, y keptRecord) int { return x.ended.Compare(y.ended) })

	var errs []error
	for _, unwanted := range []func(keptRecord) bool{
		func(r keptRecord) bool { return now.Sub(r.ended) >= s.config.KeepFor && !s.isPending(r) },
		func(r keptRecord) bool { return s.isFull(r.Namespace) && gone(r.Dir) }, // the operator has made room
		func(r keptRecord) bool { return s.isFull(r.Namespace) && s.isExported(r) },
	} {
		kept = slices.DeleteFunc(kept, func(r keptRecord) bool {
			if !unwanted(r) || s.config.IsEvidence != nil && s.config.IsEvidence(r.Dir) {
				return false
			}
			errs = append(errs, s.remove(r))
			return true
		})
	}
	return errors.Join(errs...)
}

// isPending reports whether a sink still lacks some of a record.
func (s *Store) isPending(r keptRecord) bool {
	return slices.ContainsFunc(s.exporters[1:1+len(s.config.Sinks)], func(x *exporter) bool { return x.get(r.ID) != nil })
}

// isExported reports whether no sink waits for a record, and one has all that matters of it.
func (s *Store) isExported(r keptRecord) bool {
	return !s.isPending(r) && slices.ContainsFunc(s.exporters, func(x *exporter) bool {
		return x.sink.Keeps() >= r.needs && x.hasAll(r.Entry)
	})
}

// removeDrafts removes what a plugin left that was killed as it wrote. The names start with a dot.
func (s *Store) removeDrafts() {
	drafts, _ := fs.Glob(os.DirFS(s.config.Dir), "*/.*") // the pattern is valid
	for _, name := range drafts {
		_ = os.Remove(filepath.Join(s.config.Dir, name))
	}
	allocs, _ := os.ReadDir(s.config.Dir) // there may be none yet
	for _, alloc := range allocs {
		_ = syscall.Rmdir(filepath.Join(s.config.Dir, alloc.Name())) // fails while it has records
	}
}

// findSuffixes returns what may follow a record's ID in the names of its files, but for its entry.
// Some are of sinks that the node no longer has.
func (s *Store) findSuffixes() []string {
	suffixes := map[string]bool{"": true, ".index": true}
	for _, x := range s.exporters {
		suffixes["."+x.sink.Name()] = true
	}
	names, _ := fs.Glob(os.DirFS(s.config.Dir), "*/*.*") // the pattern is valid
	for _, name := range names {
		if _, kind, _ := strings.Cut(filepath.Base(name), "."); kind != "json" {
			suffixes["."+kind] = true
		}
	}
	return slices.Sorted(maps.Keys(suffixes))
}

// settle measures the records whose allocations have gone since its last call.
func (s *Store) settle() {
	s.load()
	s.mu.Lock()
	unsettled := slices.Collect(maps.Values(s.unsettled))
	s.mu.Unlock()
	for _, e := range unsettled {
		if !gone(e.AllocDir) || !s.isFinal(e) {
			continue
		}
		if r, ok := measure(e); ok {
			s.mu.Lock()
			delete(s.unsettled, e.ID)
			s.kept[e.ID] = r
			s.used[e.Namespace] += r.size
			s.mu.Unlock()
		}
	}
}

// remove deletes the entry last, so that a removal that was cut short is taken up again.
func (s *Store) remove(e keptRecord) error {
	for _, x := range s.exporters {
		x.abandon(e.ID)
	}
	parent := filepath.Dir(e.Dir)
	for _, suffix := range s.suffixes {
		if err := os.RemoveAll(e.Dir + suffix); err != nil {
			return err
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
	s.used[e.Namespace] -= e.size
	return nil
}
