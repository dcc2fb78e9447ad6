package ebpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cilium/ebpf/ringbuf"
)

const (
	// ringSize is RING_SIZE of audit.c.
	ringSize = 1 << 20
	// guestKey is the programs' key for a guest's only workload.
	guestKey = 1

	// A batch is full at batchSize. After one below smallBatch Watch sleeps for batchDelay, so
	// that a busy workload does not wake it for every event. A larger one may start a burst.
	batchSize  = 128 << 10
	smallBatch = 4 << 10
	batchDelay = 10 * time.Millisecond
)

// Heartbeat is the longest that Watch goes without a report, given the CPU time.
const Heartbeat = 3 * time.Second

// CountedCalls is how many system calls, from number 0 on, a full audit counts.
const CountedCalls = len(auditTally{}.Calls)

// An Audit reports what one workload does. A full one adds the files that it reads
// and a count of its system calls.
type Audit struct {
	probes *programs
	full   bool
	key    uint64
	ring   *ring
	wake   chan struct{} // ends Watch's sleep
}

// A Batch is what has happened since the last one. It is left undecoded, so that a
// guest has only to pass it on.
type Batch struct {
	// Samples holds events, each after its length.
	Samples []byte `json:",omitempty"`
	// Lost counts, by Kind, the events for which the kernel had no room.
	Lost [kinds]uint64 `json:",omitzero"`
	// Calls counts system calls by number, in the last batch of a full audit.
	Calls []uint64 `json:",omitempty"`
	// Skipped, in the last batch, is how often the kernel did not run a probe because it
	// had preempted the same one. It cannot say for which process, or if an event was due.
	Skipped uint64 `json:",omitempty"`
}

// AuditGuest audits every process of this machine that is outside the root cgroup.
// They must be below one pid namespace, which is a child of the first.
// Types are its kernel's [AuditTypes], or nil.
func AuditGuest(full bool, types []byte) (*Audit, error) {
	p, err := attachGuestProbes(full, types)
	if err != nil {
		return nil, err
	}
	a, err := newAudit(p, full, guestKey)
	if err != nil {
		return nil, errors.Join(err, p.close())
	}
	return a, nil
}

// AuditCgroup audits the processes of the version 2 cgroup with the given ID, which
// must not be able to create cgroups or pid namespaces.
func AuditCgroup(cgroup uint64, full bool) (*Audit, error) {
	return auditCgroup(hostStore, cgroup, full)
}

func auditCgroup(s store, cgroup uint64, full bool) (*Audit, error) {
	p, err := s.open(auditFamily(full), cgroup)
	if err != nil {
		return nil, err
	}
	a, err := newAudit(p, full, cgroup)
	if err != nil {
		return nil, errors.Join(err, p.close())
	}
	return a, nil
}

// newAudit has the probes watch a key.
func newAudit(p *programs, full bool, key uint64) (*Audit, error) {
	r, err := p.newRing(key, new(auditTally), ringSize)
	if err != nil {
		return nil, err
	}
	return &Audit{probes: p, full: full, key: key, ring: r, wake: make(chan struct{}, 1)}, nil
}

// Renew returns an audit to take the place of a, with none of its events or counts.
// A Watch of the old one fails.
func (a *Audit) Renew() (*Audit, error) {
	next, err := newAudit(a.probes, a.full, a.key)
	if err != nil {
		return nil, err
	}
	return next, a.ring.close()
}

// Watch reports batches until Flush is called, or report fails. A batch is valid
// only during the call.
func (a *Audit) Watch(report func(Batch) error) error {
	var (
		b        Batch
		tally    auditTally
		reported [kinds]uint64
	)
	skippedBefore, err := a.probes.skipped()
	if err != nil {
		return err
	}
	for last := false; !last; {
		b.Samples, err = a.read(b.Samples[:0])
		last = errors.Is(err, ringbuf.ErrFlushed)
		if err != nil && !last {
			return fmt.Errorf("read the audit: %w", err)
		}
		if err := a.probes.maps[talliesMap].Lookup(a.key, &tally); err != nil {
			return fmt.Errorf("read the audit's count of lost events: %w", err)
		}
		for kind, total := range tally.Lost {
			b.Lost[kind], reported[kind] = total-reported[kind], total
		}
		if last && a.full {
			b.Calls = tally.Calls[:]
		}
		if last {
			skipped, err := a.probes.skipped()
			if err != nil {
				return err
			}
			b.Skipped = skipped - skippedBefore
		}
		if err := report(b); err != nil {
			return err
		}
		if !last && len(b.Samples) < smallBatch {
			select {
			case <-time.After(batchDelay):
			case <-a.wake:
			}
		}
	}
	return nil
}

// read waits up to a Heartbeat for a sample, and appends it and those behind it.
func (a *Audit) read(samples []byte) ([]byte, error) {
	a.ring.SetDeadline(time.Now().Add(Heartbeat))
	var rec ringbuf.Record
	for {
		if err := a.ring.ReadInto(&rec); errors.Is(err, os.ErrDeadlineExceeded) {
			return samples, nil
		} else if err != nil {
			return samples, err
		}
		samples = binary.LittleEndian.AppendUint16(samples, uint16(len(rec.RawSample)))
		samples = append(samples, rec.RawSample...)
		if rec.Remaining == 0 || len(samples) >= batchSize {
			return samples, nil
		}
	}
}

// Flush makes Watch return once it has reported all that has happened so far.
func (a *Audit) Flush() error {
	err := a.ring.Flush()
	select {
	case a.wake <- struct{}{}:
	default:
	}
	return err
}

// Close ends the audit.
func (a *Audit) Close() error { return errors.Join(a.probes.close(), a.ring.close()) }
