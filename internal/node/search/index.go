package search

import (
	"context"
	"encoding/json"
	"os"

	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// indexVersion is the format of an index: the activity of one sealed record, in a file of its
// own. It is only a cache, so one that is missing, damaged or of another version is ignored.
const indexVersion = 1

func readIndex(path string) (a activity, ok bool) {
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &a)
	}
	return a, err == nil && a.Version == indexVersion
}

// digest reads a record that is not running, and stores its index if that is wanted and whole.
func (a *activity) digest(s Source, store bool) {
	var all contacts
	a.readAll(s.Dir, all.add)
	a.Contacts = all.list
	if store && a.Outcome != "" && a.unread == "" {
		data, _ := json.Marshal(a)             // it has nothing that could fail
		_ = os.WriteFile(s.index, data, 0o600) // if it is missing or cut short, searches read the log
	}
}

// Indexer is the sink that indexes each of a Nomad node's records as it ends.
type Indexer struct{}

// Name implements [retention.Sink].
func (Indexer) Name() string { return "search" }

// Keeps implements [retention.Sink].
func (Indexer) Keeps() retention.Coverage { return retention.Nothing }

// Deliver implements [retention.Sink]. It never fails, since a search can do without the index.
func (Indexer) Deliver(ctx context.Context, e retention.Entry, _ *record.Cursor, final bool) error {
	if final {
		s := entrySource(e)
		a := describe(ctx, s)
		a.digest(s, true)
	}
	return nil
}
