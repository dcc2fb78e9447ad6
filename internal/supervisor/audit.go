package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/guest/api"
	"github.com/paddock-sandbox/paddock/internal/record"
	"github.com/paddock-sandbox/paddock/internal/wire"
)

// startAudit records the workload's programs, as seen by the kernel that runs them.
// RootID is its root user's ID on the host, if the host runs it.
func (s *supervisor) startAudit(ctx context.Context, rootID int) error {
	if s.isVM() {
		return s.auditInGuest(ctx)
	}
	group, err := s.groups.workload.ID()
	if err != nil {
		return err
	}
	audit, err := ebpf.NewAudit(group)
	if err != nil {
		return err
	}
	s.follow(audit, func() error {
		return api.WatchAudit(audit, uint32(rootID), func(e api.AuditEvent) { s.recordExec(record.Host, e) })
	})
	return nil
}

func (s *supervisor) auditInGuest(ctx context.Context) error {
	_, stream, err := api.Audit.Open(ctx, s.agent, wire.None{})
	if err != nil {
		return fmt.Errorf("start the guest's audit: %w", err)
	}
	s.draining.Go(func() {
		defer stream.Close()
		for {
			var e api.AuditEvent
			if err := stream.Receive(&e); err != nil {
				s.auditEnded(s.blame(err))
				return
			}
			s.recordExec(record.Guest, e)
		}
	})
	return nil
}

func (s *supervisor) recordExec(source record.Source, e api.AuditEvent) {
	if e.Lost > 0 {
		s.log.Add(record.Event{Type: record.TypeLost, Source: source, Count: e.Lost, Reason: "programs started faster than they could be recorded"})
		return
	}
	s.log.Add(record.Event{
		Type: record.TypeExec, Source: source,
		Path: e.Path, Argv: e.Argv, Truncated: e.Truncated, PID: e.PID, PPID: e.PPID, UID: &e.UID,
	})
}

// A feed is an eBPF program's stream of events.
type feed interface {
	io.Closer
	Flush() error
}

// follow runs watch, which reads f, until the sandbox is gone and f is empty.
func (s *supervisor) follow(f feed, watch func() error) {
	var watcher sync.WaitGroup
	watcher.Go(func() { s.auditEnded(watch()) })
	s.undo = append(s.undo, func() {
		if f.Flush() == nil {
			watcher.Wait()
		}
		_ = f.Close()
	})
}

// auditEnded keeps a workload from running unobserved. In the ordinary course of
// things the outcome has been decided by now.
func (s *supervisor) auditEnded(err error) {
	e, ok := errors.AsType[*ending](err)
	if !ok {
		e = lost("the audit ended before the command did: %v", err)
	}
	s.end(e)
}
