package ebpf

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// A Tripwire kills any program that is started in its cgroups, before it runs.
type Tripwire struct {
	events  *feed[tripwireTrip]
	machine uint64
}

func tripwireFamily() family {
	return family{
		name: "tripwire", version: [][]byte{_TripwireBytes}, load: loader(loadTripwire),
		tracepoints: []tracepoint{{"sched_process_exec", tripwireProgPaddockTrip}},
	}
}

// NewTripwire takes the IDs of two version 2 cgroups, and is armed for the gateway's.
func NewTripwire(gateway, machine uint64) (*Tripwire, error) {
	return newTripwire(hostStore, gateway, machine)
}

func newTripwire(s store, gateway, machine uint64) (*Tripwire, error) {
	events, err := openFeed[tripwireTrip](s, tripwireFamily(), gateway, machine)
	if err != nil {
		return nil, err
	}
	return &Tripwire{events, machine}, nil
}

// ArmMachine arms the tripwire for the machine's cgroup too.
func (t *Tripwire) ArmMachine() error {
	if err := t.events.put(talliesMap, t.machine, &feedTally{Sandbox: t.events.sandbox}); err != nil {
		return fmt.Errorf("arm the eBPF tripwire: %w", err)
	}
	return nil
}

// DisarmMachine undoes ArmMachine.
func (t *Tripwire) DisarmMachine() error { return t.events.remove(t.machine) }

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
func (t *Tripwire) Close() error { return t.events.close() }
