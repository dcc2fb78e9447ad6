package ebpf

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// A Tripwire kills any program that is started in its cgroups, before it runs.
type Tripwire struct {
	objects tripwireObjects
	events  *ringReader[tripwireTrip]
	link    link.Link
}

// NewTripwire arms a tripwire for the version 2 cgroups with the given IDs. A zero
// stands for none.
func NewTripwire(cgroups [2]uint64) (*Tripwire, error) {
	t := new(Tripwire)
	spec, err := loadTripwire()
	if err == nil {
		err = spec.Variables[tripwireVarCgroups].Set(cgroups)
	}
	if err == nil {
		err = spec.LoadAndAssign(&t.objects, nil)
	}
	if err != nil {
		return nil, fmt.Errorf("load eBPF tripwire: %w", err)
	}

	t.link, err = link.AttachRawTracepoint(link.RawTracepointOptions{Name: "sched_process_exec", Program: t.objects.PaddockTrip})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("attach eBPF tripwire: %w", err), t.objects.Close())
	}
	t.events, err = newRingReader[tripwireTrip](t.objects.PaddockEvents, t.objects.PaddockDropped)
	if err != nil {
		return nil, errors.Join(err, t.link.Close(), t.objects.Close())
	}
	return t, nil
}

// Watch reports the first 15 bytes of the name of each program that was killed, and
// the number of those that came too fast to report, until Flush is called.
func (t *Tripwire) Watch(tripped func(cgroup uint64, program string), lost func(uint64)) error {
	return t.events.run(func(trip tripwireTrip) {
		tripped(trip.Cgroup, unix.ByteSliceToString(trip.Program[:]))
	}, lost)
}

// Flush makes Watch return once it has reported all that has happened so far.
func (t *Tripwire) Flush() error { return t.events.ring.Flush() }

// Close disarms the tripwire.
func (t *Tripwire) Close() error {
	return errors.Join(t.link.Close(), t.events.ring.Close(), t.objects.Close())
}
