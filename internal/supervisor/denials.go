package supervisor

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan/briefing"
)

const (
	maxListedDenials = 32
	// maxNoticedHosts keeps a scan from burying a task's other events.
	maxNoticedHosts = 32
)

// denials remembers what has been said about refused connections.
type denials struct {
	mu      sync.Mutex
	noticed []string // hosts
	listed  []string // lines, oldest first
}

// forget is for a new machine, whose list is empty.
func (d *denials) forget() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.listed = nil
}

// recordTraffic logs an event of the network. If it is a denial, the task's owner
// and the workload hear of it too, before the connection is refused.
func (s *supervisor) recordTraffic(e record.Event) {
	s.log.Add(e)
	s.activity.touch()
	if e.Type == record.TypeApproval {
		s.announceApproval(e)
		return
	}
	if e.Verdict != record.Deny {
		return
	}
	line := e.Summary()
	d := &s.denials
	d.mu.Lock()
	defer d.mu.Unlock()

	if len(d.noticed) < maxNoticedHosts && !slices.Contains(d.noticed, e.Host) {
		d.noticed = append(d.noticed, e.Host)
		s.notices.add("Egress: " + line)
		if len(d.noticed) == maxNoticedHosts {
			s.notices.add("Egress: denials of further hosts are in the audit log only")
		}
	}
	if slices.Contains(d.listed, line) {
		return
	}
	d.listed = append(d.listed[max(0, len(d.listed)+1-maxListedDenials):], line)

	// The file is a courtesy, and a guest that is slow to take it does without.
	ctx, cancel := context.WithTimeout(s.running, time.Second)
	defer cancel()
	select {
	case <-s.started:
		_, _ = agent.WriteFile.Call(ctx, s.activity.agent.Load(), agent.File{Path: briefing.DeniedPath, Content: []byte(strings.Join(d.listed, "\n") + "\n")})
	case <-ctx.Done():
	}
}
