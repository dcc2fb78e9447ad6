// Package audit records what a sandbox does, as a kernel sees it. An [Auditor] logs the
// workload's processes and system calls, and a [Tripwire] catches a gateway or a VMM that
// has been subverted. The package also knows system calls by name, for a plan's filter.
package audit

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Config describes one sandbox's audit. Its functions are called concurrently.
type Config struct {
	Plan plan.Plan
	Log  func(record.Event)
	// Workload is the host's cgroup in which the workload uses CPU time.
	Workload cgroup.Group
	// RootID is the host's ID for the workload's root user, if the host runs the workload.
	RootID int
	// Probes are what [Prepare] returned.
	Probes *Probes
	// Halted reports whether the guest cannot be heard because its VMM has stopped it.
	Halted func() bool

	// Failed must end the sandbox, which would otherwise run unobserved.
	Failed func(error)
	// OnAuditStalled must kill the sandbox at once, since its guest computes and reports nothing.
	OnAuditStalled func(message string)
}

// An Auditor records what a workload does, in one machine after another.
type Auditor interface {
	// Start is called for each machine, before any of the workload runs in it. If the events
	// come from the guest, it returns a function that reads them to their end. The caller
	// must run that, with a context that ends when the guest's silence no longer matters.
	Start(ctx context.Context, guest *wire.Client) (read func(context.Context) error, err error)
	// LogMissingEvents is called when a guest did not hand over its last events.
	LogMissingEvents()
	// Close logs the last events, once the workload is dead.
	Close()
}

// New returns the auditor for a plan's isolation.
func New(c Config) Auditor {
	if c.Plan.Isolation == plan.Namespace {
		return hostAuditor{c}
	}
	return &guestAuditor{Config: c}
}

// Probes watch the workload's cgroup, which outlasts a reset, in the host's kernel.
type Probes struct {
	load    func() (*ebpf.Audit, error) // nil if the host has nothing to watch
	stop    func()                      // nil until they are read
	closing sync.Once
}

// Prepare begins to load the probes that a plan's isolation and audit level need on the host.
func Prepare(p plan.Plan, workload cgroup.Group) *Probes {
	if p.Isolation != plan.Namespace || p.Audit.Level == plan.AuditOff {
		return new(Probes)
	}
	load := sync.OnceValues(func() (*ebpf.Audit, error) {
		group, err := workload.ID()
		if err != nil {
			return nil, err
		}
		return ebpf.AuditCgroup(group, p.Audit.Level == plan.AuditFull)
	})
	// Loading is mostly waiting for the kernel, so the sandbox is built meanwhile.
	go func() { _, _ = load() }()
	return &Probes{load: load}
}

// Close can be repeated.
func (p *Probes) Close() {
	p.closing.Do(func() {
		switch {
		case p.stop != nil:
			p.stop()
		case p.load != nil:
			if programs, err := p.load(); err == nil {
				_ = programs.Close()
			}
		}
	})
}

// A hostAuditor reads the [Probes].
type hostAuditor struct{ Config }

func (a hostAuditor) Start(context.Context, *wire.Client) (func(context.Context) error, error) {
	if a.Probes.load == nil || a.Probes.stop != nil {
		return nil, nil
	}
	programs, err := a.Probes.load()
	if err != nil {
		return nil, err
	}
	decoder := NewDecoder(a.Plan, record.Host, uint32(a.RootID), a.Log)
	a.Probes.stop = Follow(programs, func() error {
		queue := newBacklog(decoder.Record, a.Failed)
		defer queue.close()
		return programs.Watch(queue.add)
	}, a.Failed)
	return nil, nil
}

// LogMissingEvents has nothing to report, because the host's events do not depend on the agent.
func (hostAuditor) LogMissingEvents() {}

func (a hostAuditor) Close() { a.Probes.Close() }

// A guestAuditor reads the events that the agent of a VM forwards from the guest's kernel.
type guestAuditor struct {
	Config
	// logging is held from the start of a guest's events until the last has been logged, which
	// may be after the guest has gone.
	logging sync.Mutex
	stream  atomic.Pointer[wire.Stream] // of the latest guest
}

func (a *guestAuditor) Start(ctx context.Context, guest *wire.Client) (func(context.Context) error, error) {
	if a.Plan.Audit.Level == plan.AuditOff {
		return nil, nil
	}
	_, stream, err := agent.Audit.Open(ctx, guest, wire.None{})
	if err != nil {
		return nil, fmt.Errorf("start the guest's audit: %w", err)
	}
	a.stream.Store(stream)
	return func(ctx context.Context) error { return endedError(a.read(ctx, stream)) }, nil
}

func (a *guestAuditor) read(ctx context.Context, stream *wire.Stream) error {
	defer stream.Close()
	var heard atomic.Bool
	go a.watchSilence(ctx, &heard)

	a.logging.Lock()
	queue := newBacklog(NewDecoder(a.Plan, record.Guest, 0, a.Log).Record, a.Failed)
	defer func() {
		go func() {
			defer a.logging.Unlock()
			queue.close()
		}()
	}()
	for {
		var batch ebpf.Batch
		if err := stream.Receive(&batch); err != nil {
			return err
		}
		heard.Store(true)
		if err := queue.add(batch); err != nil {
			return err
		}
	}
}

func (a *guestAuditor) watchSilence(ctx context.Context, heard *atomic.Bool) {
	var quiet silence
	for {
		select {
		case <-time.After(silenceTick):
		case <-ctx.Done():
			return
		}
		stats, err := a.Workload.Stats()
		if err != nil {
			a.Failed(fmt.Errorf("CPU time cannot be measured: %w", err))
			return
		}
		wasHeard := heard.Swap(false)
		quiet.tick(wasHeard || a.Halted(), stats.CPU)
		if quiet.length >= maxSilence {
			a.OnAuditStalled(fmt.Sprintf("the guest's audit went silent while it used %s of CPU time", maxSilence))
			return
		}
	}
}

func (a *guestAuditor) LogMissingEvents() {
	a.Log(record.Event{Type: record.TypeLost, Source: record.Host, Reason: "the guest did not finish, so its last events may be missing"})
}

func (a *guestAuditor) Close() {
	if stream := a.stream.Load(); stream != nil {
		_ = stream.Close() // in case its VMM could not be killed
	}
	a.logging.Lock()
	defer a.logging.Unlock()
}

const (
	// maxSilence is how long a guest may compute without a word from its audit.
	maxSilence = 5 * ebpf.Heartbeat
	// silenceTick is how often a silence is measured.
	silenceTick = time.Second
)

// A silence measures how long a guest has computed since its audit was last heard.
// It counts CPU time and not elapsed time, because a guest that is throttled, or whose host
// is busy, may get no chance to send a heartbeat.
type silence struct{ length, cpu time.Duration }

// tick takes the CPU time that the guest has used in all. No tick counts for more than its
// length, so that neither many CPUs nor a pause of the supervisor shorten the guest's
// time to answer.
func (s *silence) tick(heard bool, cpu time.Duration) {
	s.length += min(cpu-s.cpu, silenceTick)
	s.cpu = cpu
	if heard {
		s.length = 0
	}
}
