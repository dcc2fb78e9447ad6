package node

import (
	"fmt"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// LabelProfile names the profile whose quota a sandbox counts towards.
const LabelProfile = "paddock.profile"

// A Quota holds each profile to its number of sandboxes on the node. Those that exist are
// counted on disk, so it remembers only the starts in progress. The zero value is ready to use.
type Quota struct {
	mu       sync.Mutex
	reserved map[string]string // the profile of each sandbox, by ID
}

// Reserve holds a place for a sandbox until cancel is called. Start does this itself, so
// Reserve is only for a caller that must know of a place before it gathers the sandbox's files.
// The error is [wire.NoRoom].
func (n Node) Reserve(config sandbox.Config) (cancel func(), err error) {
	q := n.Quota
	if q == nil {
		return func() {}, nil
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if _, held := q.reserved[config.ID]; held {
		return func() {}, nil
	}
	if err := q.checkRoom(n.Host, config.Plan); err != nil {
		return nil, wire.NoRoom.Wrap(err)
	}
	if q.reserved == nil {
		q.reserved = map[string]string{}
	}
	q.reserved[config.ID] = config.Plan.Profile
	return func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		delete(q.reserved, config.ID)
	}, nil
}

func (q *Quota) checkRoom(host sandbox.Host, p plan.Plan) error {
	if p.MaxSandboxes <= 0 {
		return nil
	}
	boxes, err := host.List()
	if err != nil {
		return fmt.Errorf("count the node's sandboxes: %w", err)
	}
	taken := 0
	for _, profile := range q.reserved {
		if profile == p.Profile {
			taken++
		}
	}
	for _, box := range boxes {
		if _, counted := q.reserved[box.ID()]; counted || box.Labels()[LabelProfile] != p.Profile {
			continue
		}
		if _, err := record.ReadResult(box.RecordDir()); err != nil { // it has not ended
			taken++
		}
	}
	if taken >= p.MaxSandboxes {
		return fmt.Errorf("this node already runs as many sandboxes as profile %q permits, with max_sandboxes_per_node = %d: "+
			"try again when one has ended, or on another node", p.Profile, p.MaxSandboxes)
	}
	return nil
}
