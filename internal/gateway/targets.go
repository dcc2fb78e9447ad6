package gateway

import (
	"sync"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
)

// A targetTable holds what the sessions of one target know of each other.
type targetTable struct {
	mu       sync.Mutex
	sessions map[proto.Target]int
	used     map[proto.Target]bool
	// opaque targets are not on port 443 and do not announce HTTP, and the gateway cannot be
	// their client. A database with a private CA is one. Their TLS passes through.
	opaque targetSet
	// pushedTo are the targets to which git has begun a push over HTTP/2.
	pushedTo targetSet
}

func newTargetTable() *targetTable {
	return &targetTable{sessions: map[proto.Target]int{}, used: map[proto.Target]bool{}}
}

// join counts a session until it calls leave. That reports whether it was the last of a run
// of overlapping sessions in which no client made a request.
func (t *targetTable) join(target proto.Target) (leave func() bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sessions[target]++
	return sync.OnceValue(func() bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.sessions[target]--
		if t.sessions[target] > 0 {
			return false
		}
		used := t.used[target]
		delete(t.sessions, target)
		delete(t.used, target)
		return !used
	})
}

// markUsed says that one of the target's open sessions speaks HTTP.
func (t *targetTable) markUsed(target proto.Target) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.used[target] = true
}

// maxTargetSet is the size at which a [targetSet] starts afresh.
const maxTargetSet = 1024

// A targetSet remembers something that can be found out again. Its zero value is empty.
type targetSet struct {
	mu      sync.Mutex
	targets map[proto.Target]bool
}

func (s *targetSet) has(target proto.Target) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.targets[target]
}

func (s *targetSet) add(target proto.Target) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.targets == nil || len(s.targets) == maxTargetSet {
		s.targets = map[proto.Target]bool{}
	}
	s.targets[target] = true
}
