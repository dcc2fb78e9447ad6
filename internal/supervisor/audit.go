package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/audit"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxSilence is how long a guest may compute without a word from its audit.
const maxSilence = 5 * ebpf.Heartbeat

// prepareAudit returns the function that starts to record what the workload does, as
// seen by the kernel that runs it. RootID is its root user's ID on the host, if the
// host runs it. Start is called for each machine.
func (s *supervisor) prepareAudit(rootID int) (start func(context.Context) error) {
	if s.Plan.Audit.StopOnOverflow {
		go s.watchOverflow()
	}
	switch {
	case s.Plan.Audit.Level == plan.AuditOff:
		return func(context.Context) error { return nil }
	case s.isVM():
		return s.auditInGuest
	}

	// This is mostly waiting for the kernel, so the sandbox is built meanwhile.
	open := sync.OnceValues(func() (*ebpf.Audit, error) {
		group, err := s.groups.workload.ID()
		if err != nil {
			return nil, err
		}
		return ebpf.AuditCgroup(group, s.Plan.Audit.Level == plan.AuditFull)
	})
	go func() { _, _ = open() }()
	followed := false
	s.undo = append(s.undo, func() {
		if auditor, err := open(); err == nil && !followed {
			_ = auditor.Close()
		}
	})
	return func(context.Context) error {
		auditor, err := open()
		if err != nil || followed { // it watches the cgroup, which outlasts a reset
			return err
		}
		scribe := audit.NewScribe(s.Plan, record.Host, uint32(rootID), s.log.Add)
		followed = true
		s.follow(auditor, func() error { return auditor.Watch(scribe.Record) })
		return nil
	}
}

func (s *supervisor) auditInGuest(ctx context.Context) error {
	_, stream, err := agent.Audit.Open(ctx, s.agent, wire.None{})
	if err != nil {
		return fmt.Errorf("start the guest's audit: %w", err)
	}
	var heard atomic.Bool
	l := s.life
	go s.watchSilence(l, &heard)

	scribe := audit.NewScribe(s.Plan, record.Guest, 0, s.log.Add)
	l.draining.Go(func() {
		defer stream.Close()
		for {
			var batch ebpf.Batch
			err := stream.Receive(&batch)
			if err == nil {
				heard.Store(true)
				err = scribe.Record(batch)
			}
			if err != nil {
				if !l.retired.Load() {
					s.auditEnded(s.blame(l, err))
				}
				return
			}
		}
	})
	return nil
}

// A silence measures how long a guest has computed since its audit was last heard.
// The clock would be unfair to a guest that is throttled, or whose host is busy.
type silence struct{ length, cpu time.Duration }

// silenceTick is how often a silence is measured.
const silenceTick = time.Second

// tick takes the CPU time that the guest has used in all, and reports whether the
// silence is too long. No tick counts for more than its length, so that neither many
// CPUs nor a pause of the supervisor shorten the guest's time to answer.
func (q *silence) tick(heard bool, cpu time.Duration) bool {
	q.length, q.cpu = q.length+min(cpu-q.cpu, silenceTick), cpu
	if heard {
		q.length = 0
	}
	return q.length >= maxSilence
}

func (s *supervisor) watchSilence(l *life, heard *atomic.Bool) {
	var quiet silence
	for s.sleep(silenceTick) && !l.retired.Load() {
		if stats, err := s.groups.machine.Stats(); err != nil {
			s.end(lost("CPU time cannot be measured: %v", err))
		} else if quiet.tick(heard.Swap(false) || l.halted.Load(), stats.CPU) {
			message := fmt.Sprintf("the guest's audit went silent while it used %s of CPU time", maxSilence)
			s.abort(&ending{record.Killed, byForce, message, "audit"})
		}
	}
}

func (s *supervisor) watchOverflow() {
	select {
	case <-s.log.Overflowed():
		s.end(&ending{record.Killed, byForce, `audit events were lost, and the profile's audit.overflow is "stop"`, "audit"})
	case <-s.running.Done():
	}
}

// A feed is an eBPF program's stream of events.
type feed interface {
	io.Closer
	Flush() error
}

// follow runs watch, which reads f, until the sandbox is gone and f is empty.
func (s *supervisor) follow(f feed, watch func() error) { s.undo = append(s.undo, s.watch(f, watch)) }

// watch runs read, which reads f, until stop is called and f is empty.
func (s *supervisor) watch(f feed, read func() error) (stop func()) {
	var (
		reader  sync.WaitGroup
		stopped atomic.Bool
	)
	reader.Go(func() {
		if err := read(); !stopped.Load() {
			s.auditEnded(err)
		}
	})
	return func() {
		if stopped.Store(true); f.Flush() == nil {
			reader.Wait()
		}
		_ = f.Close()
	}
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
