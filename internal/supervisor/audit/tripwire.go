package audit

import (
	"fmt"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
)

// A Tripwire reports a gateway or a machine that does what only a subverted one would. It
// watches for them to start a program, and is told of other offences through Trip. Only
// Trip may be called concurrently.
type Tripwire struct {
	Gateway, Machine cgroup.Group
	Log              func(record.Event)
	// Tripped must kill the sandbox at once.
	Tripped func(message string)
	// Failed must end the sandbox, which is no longer watched.
	Failed func(error)

	programs *ebpf.Tripwire // nil until it is armed
	stop     func()
}

// Arm watches the gateway, and the VMM if there is one. Each must have answered by now,
// since its own start would count. The agent of a namespace sandbox is never watched,
// because starting programs is its job.
func (t *Tripwire) Arm(hasVMM bool) error {
	if t.programs == nil {
		if err := t.watchGateway(); err != nil {
			return err
		}
	}
	if hasVMM {
		return t.programs.ArmMachine()
	}
	return nil
}

func (t *Tripwire) watchGateway() error {
	gateway, err := t.Gateway.ID()
	if err != nil {
		return err
	}
	machine, err := t.Machine.ID()
	if err != nil {
		return err
	}
	programs, err := ebpf.NewTripwire(gateway, machine)
	if err != nil {
		return err
	}
	onExec := func(group uint64, program string) {
		t.Trip(group == gateway, fmt.Sprintf("started the program %q", program))
	}
	onLoss := func(n uint64) {
		t.Log(record.Event{Type: record.TypeLost, Source: record.Host, Of: record.TypeTripwire, Count: n})
	}
	t.programs = programs
	t.stop = Follow(programs, func() error { return programs.Watch(onExec, onLoss) }, t.Failed)
	return nil
}

// ExpectVMM lets the next VMM start. The last one must be gone.
func (t *Tripwire) ExpectVMM() error {
	if t.programs == nil {
		return nil
	}
	return t.programs.DisarmMachine()
}

// Trip reports an offence of the gateway, or else of the machine.
func (t *Tripwire) Trip(byGateway bool, offence string) {
	who := "the VMM or agent"
	if byGateway {
		who = "the gateway"
	}
	t.Tripped(fmt.Sprintf("tripwire: %s %s, so it may have been subverted", who, offence))
	t.Log(record.Event{Type: record.TypeTripwire, Source: record.Host, Reason: who + " " + offence})
}

// Close reports the offences so far, and stops watching.
func (t *Tripwire) Close() {
	if t.stop != nil {
		t.stop()
	}
}
