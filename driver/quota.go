package driver

import (
	"fmt"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// A quota holds each profile to its number of sandboxes on the node. Those that
// exist are counted on disk, so only starts in progress need remembering, and
// they end with the plugin.
type quota struct {
	mu       sync.Mutex
	starting map[string]string // the profile of each sandbox, by ID
}

// reserve holds a place for a sandbox. Call release once it has started, or failed to.
func (q *quota) reserve(host sandbox.Host, config sandbox.Config) (release func(), err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	profile, most := config.Plan.Profile, config.Plan.MaxSandboxes
	if most > 0 {
		taken, err := q.count(host, profile)
		if err != nil {
			return nil, recoverable{fmt.Errorf("count the node's sandboxes: %w", err)}
		}
		if taken >= most {
			return nil, recoverable{wire.NoRoom.Errorf("this node already runs as many sandboxes as profile %q permits, with max_sandboxes_per_node = %d: "+
				"try again when one has ended, or on another node", profile, most)}
		}
	}
	if q.starting == nil {
		q.starting = map[string]string{}
	}
	q.starting[config.ID] = profile
	return func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		delete(q.starting, config.ID)
	}, nil
}

func (q *quota) count(host sandbox.Host, profile string) (taken int, err error) {
	for _, starting := range q.starting {
		if starting == profile {
			taken++
		}
	}
	boxes, err := host.List()
	for _, box := range boxes {
		if _, counted := q.starting[box.ID()]; counted || box.Labels()[labelProfile] != profile {
			continue
		}
		if _, err := record.ReadResult(box.RecordDir()); err != nil { // it has not ended
			taken++
		}
	}
	return taken, err
}
