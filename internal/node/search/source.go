package search

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// A Source is one record to search.
type Source struct {
	// Subject has what is known without reading the record.
	records.Subject
	Dir string

	host  *sandbox.Host // has its sandbox, if that exists
	index string        // the path of its index, if it may have one
	// storesIndex is set where no plugin makes the index, so that the first search does.
	storesIndex bool
}

func entrySource(e retention.Entry) Source {
	return Source{Dir: e.Dir, index: e.Dir + ".index", Subject: records.Subject{
		ID: e.ID, Namespace: e.Namespace, Job: e.Job, Alloc: e.Alloc, Task: e.Task, Attempt: e.Attempt,
		Record: fmt.Sprintf("%s/%s/%d", e.Alloc, e.Task, e.Attempt),
	}}
}

// OfEntries returns the sources for records of Nomad tasks.
func (s *Searcher) OfEntries(entries []retention.Entry) []Source {
	sources := make([]Source, len(entries))
	for i, e := range entries {
		sources[i] = entrySource(e)
		sources[i].host = &s.Host
	}
	return sources
}

// OfHost returns a source for each record in the state directory, and for each sandbox whose
// record is elsewhere. If some cannot be found, it returns the others with the error.
func (s *Searcher) OfHost() ([]Source, error) {
	// Sandboxes come first, so that one that ends meanwhile is found by its record.
	boxes, boxesErr := s.Host.List()
	entries, entriesErr := retention.ReadEntries(s.Host.TaskRecordsDir())
	kept, keptErr := keptRecords(s.Host.UnattendedRecordsDir())

	byDir := map[string]Source{}
	for _, source := range s.OfEntries(entries) {
		source.Record = source.Dir
		byDir[source.Dir] = source
	}
	for _, dir := range kept {
		byDir[dir] = Source{Subject: records.Subject{Record: dir}, Dir: dir, index: filepath.Join(dir, ".index"), storesIndex: true}
	}
	for _, box := range boxes {
		if role := box.Manifest().Role; role != sandbox.Verifier && role != sandbox.Probe {
			source := byDir[box.RecordDir()]
			source.ID, source.Dir, source.Record, source.host = box.ID(), box.RecordDir(), box.RecordDir(), &s.Host
			byDir[source.Dir] = source
		}
	}
	var sources []Source
	for dir, source := range byDir {
		_, isNested := byDir[filepath.Dir(dir)]
		// A set-up counts under its task, once that has a log.
		if hasLog(dir) && (!isNested || !hasLog(filepath.Dir(dir))) {
			sources = append(sources, source)
		}
	}
	return sources, errors.Join(boxesErr, entriesErr, keptErr)
}

func hasLog(dir string) bool   { return !isGone(filepath.Join(dir, record.AuditFile)) }
func isSealed(dir string) bool { return !isGone(filepath.Join(dir, record.ResultFile)) }

// keptRecords returns the directories two levels below top.
func keptRecords(top string) (dirs []string, err error) {
	list := func(dir string) (paths []string) {
		entries, readErr := os.ReadDir(dir)
		if !errors.Is(readErr, fs.ErrNotExist) {
			err = errors.Join(err, readErr)
		}
		for _, entry := range entries {
			if entry.IsDir() {
				paths = append(paths, filepath.Join(dir, entry.Name()))
			}
		}
		return paths
	}
	for _, group := range list(top) {
		dirs = append(dirs, list(group)...)
	}
	return dirs, err
}

// openSandbox returns nil if the source's sandbox does not exist. Its ID may be another's by now.
func (s Source) openSandbox() *sandbox.Sandbox {
	if s.host == nil {
		return nil
	}
	box, err := s.host.Open(s.ID)
	if err != nil || box.RecordDir() != s.Dir {
		return nil
	}
	return box
}

// subject completes the source's from its record.
func (s Source) subject(a activity) records.Subject {
	sub := s.Subject
	sub.ID, sub.Labels, sub.Running = cmp.Or(sub.ID, a.ID), a.Labels, a.running
	sub.Namespace = cmp.Or(sub.Namespace, a.Labels[record.LabelLocalNamespace], "default")
	sub.Job = cmp.Or(sub.Job, a.Labels[record.LabelLocalName])
	sub.CreatedAt, sub.EndedAt, sub.Outcome = a.CreatedAt, a.EndedAt, string(a.Outcome)
	return sub
}
