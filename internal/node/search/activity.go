package search

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// An activity is all that a search needs of a record.
type activity struct {
	Version     int               `json:"version"`
	ID          string            `json:"id"`
	Labels      map[string]string `json:"labels,omitempty"`
	Credentials []string          `json:"credentials,omitempty"`
	CreatedAt   time.Time         `json:"created_at"`
	EndedAt     time.Time         `json:"ended_at"`
	Outcome     record.Outcome    `json:"outcome"`
	Contacts    []contact         `json:"contacts,omitempty"`

	running bool
	// result is nil for an activity that comes from an index.
	result *record.Result
	// unknown says why the record may have more labels and credentials than these.
	unknown string
	// unread says why it may have more contacts.
	unread string
}

// describe returns the activity of a record that has no index, without its contacts.
func describe(ctx context.Context, s Source) activity {
	// The sandbox comes first. If it goes meanwhile, its record has a result by then.
	var r record.Result
	box, labelsErr := s.openSandbox(), error(nil)
	running := box != nil && box.Alive()
	if box != nil {
		r = box.Manifest().NewResult()
	}
	if running {
		r.Labels, labelsErr = currentLabels(ctx, box)
	}
	sealed, err := record.ReadResult(s.Dir)
	if err == nil {
		r, running, labelsErr = sealed, false, nil
	}

	a := activity{Version: indexVersion, ID: r.ID, Labels: r.Labels, CreatedAt: r.CreatedAt, EndedAt: r.EndedAt, Outcome: r.Outcome, running: running, result: &r}
	for _, c := range r.Plan.Credentials {
		a.Credentials = append(a.Credentials, c.Name)
	}
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		a.unknown, a.unread = err.Error(), err.Error()
	case err != nil && box == nil:
		a.unknown = "its record has no result"
	case labelsErr != nil:
		a.unknown = "its supervisor did not say what labels it has now"
	}
	return a
}

// withoutPrivate returns the labels that a result would have.
func withoutPrivate(labels map[string]string) map[string]string {
	labels = maps.Clone(labels)
	maps.DeleteFunc(labels, func(name, _ string) bool { return strings.HasPrefix(name, ".") })
	return labels
}

// logDirs are where a record has logs: its own, and those of the sandboxes that worked for it.
var logDirs = [...]string{".", sandbox.ResolverRecordDir, sandbox.SetupRecordDir, record.VerifierDir, record.GraderDir}

// logs reads all the logs of one record, as far as they go each time.
type logs struct {
	readers [len(logDirs)]reader
	spent   []summary.ModelTotal // by the record's own log
}

// advance passes on the contacts that have been logged since its last call.
func (l *logs) advance(dir string, add func(contact)) error {
	errs := []error{l.readers[0].advance(dir, func(c contact) {
		if c.Use.Model != "" {
			l.spent = summary.AddModelTotal(l.spent, c.Use)
		}
		add(c)
	})}
	for i := 1; i < len(logDirs); i++ {
		if err := l.readers[i].advance(filepath.Join(dir, logDirs[i]), add); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// conclude passes on the contacts that are in no line of the logs, and completes the activity.
func (l *logs) conclude(a *activity, add func(contact)) {
	own := &l.readers[0]
	for i := range l.readers {
		if r := &l.readers[i]; a.running && !r.ended {
			r.whileRunning(time.Now().UTC(), add)
		} else {
			r.afterEnd(!r.ended || r == own && a.result.SealedLate, add)
		}
	}
	// A result counts the tokens of requests for which the log had no room.
	for _, total := range a.result.Models {
		if i := slices.IndexFunc(l.spent, func(t summary.ModelTotal) bool { return t.Model == total.Model }); i >= 0 {
			total = total.Without(l.spent[i])
		}
		if total.Requests > 0 {
			add(contact{kind: kind{Verdict: record.Allow, Vague: vagueLost}, Use: total, From: own.first, To: own.last})
		}
	}
	if a.Outcome != "" && !own.ended {
		a.unread = cmp.Or(a.unread, "its log is cut short")
	}
	a.CreatedAt = cmp.Or(a.CreatedAt, own.first)
}

// readAll passes on every contact of a record, one by one.
func (a *activity) readAll(dir string, add func(contact)) {
	var l logs
	if err := l.advance(dir, add); err != nil {
		a.unread = err.Error()
	}
	l.conclude(a, add)
}

// A tail is what has been read so far of a running sandbox's record.
type tail struct {
	mu sync.Mutex
	logs
	contacts contacts
}

// read sets the activity's contacts, reading only what the logs have gained.
func (t *tail) read(dir string, a *activity) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.advance(dir, t.contacts.add); err != nil && !errors.Is(err, fs.ErrNotExist) { // it may be about to make its log
		a.unread = err.Error()
	}
	a.Contacts = slices.Clone(t.contacts.list)
	t.conclude(a, func(c contact) { a.Contacts = append(a.Contacts, c) })
}

func isGone(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}
