package supervisor

import (
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// armTripwire ends the sandbox if its gateway starts a program, or its VMM if that is
// asked for. Each must have answered by now, since its own start is such an event. The
// agent of a namespace sandbox starts programs for a living.
func (s *supervisor) armTripwire(onVMM bool) (err error) {
	var gateway, vmm uint64
	if gateway, err = s.groups.gateway.ID(); err == nil && onVMM {
		vmm, err = s.groups.machine.ID()
	}
	if err != nil {
		return err
	}
	tripwire, err := ebpf.NewTripwire([2]uint64{gateway, vmm})
	if err != nil {
		return err
	}
	earlier := s.disarm
	s.vmmArmed, s.disarm = onVMM, s.watch(tripwire, func() error {
		return tripwire.Watch(func(group uint64, program string) {
			s.trip(group == gateway, fmt.Sprintf("started the program %q", program))
		}, func(n uint64) {
			s.log.Add(record.Event{Type: record.TypeLost, Source: record.Host, Of: record.TypeTripwire, Count: n})
		})
	})
	earlier() // only now, so that the gateway is never unwatched
	return nil
}

// expectVMM lets the next VMM start. The last one must be gone.
func (s *supervisor) expectVMM() error {
	if !s.vmmArmed {
		return nil
	}
	return s.armTripwire(false)
}

// trip kills a sandbox whose gateway or machine has done what only a subverted one would.
func (s *supervisor) trip(byGateway bool, deed string) {
	who := "the gateway"
	if !byGateway {
		who = "the VMM or agent"
	}
	e := killed("tripwire: %s %s, so it may have been subverted", who, deed)
	s.tripped.CompareAndSwap(nil, e)
	s.abort(e)
	s.log.Add(record.Event{Type: record.TypeTripwire, Source: record.Host, Reason: who + " " + deed})
}

// abort is end for a sandbox that cannot be trusted to finish.
func (s *supervisor) abort(e *ending) {
	s.end(e)
	_ = s.groups.sandbox.Kill() // the tear-down tries again
}

// concludeTripwire lets a tripwire overrule the outcome, since the death of the
// offender can be heard of before its cause.
func (s *supervisor) concludeTripwire(decided *ending) {
	if e := s.tripped.Load(); e != nil && e != decided {
		s.result.Outcome, s.result.ExitCode, s.result.Signal = e.outcome, e.exit.Code, e.exit.Signal
		s.result.Note(e.message)
	}
}

// vetted remembers where the gateway has lately been permitted to dial. A dial that
// it has given up on can reach the kernel after the permit has gone, and mean no harm.
type vetted struct {
	mu           sync.Mutex
	newer, older map[netip.AddrPort]bool
}

func (v *vetted) add(to netip.AddrPort) {
	const generation = 8192 // twice the permits that the firewall can hold
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.newer == nil || len(v.newer) == generation {
		v.newer, v.older = map[netip.AddrPort]bool{}, v.newer
	}
	v.newer[netip.AddrPortFrom(to.Addr().Unmap().WithZone(""), to.Port())] = true
}

// excuses reports whether a denial to the gateway can be such a dial.
func (v *vetted) excuses(d ebpf.Denial) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return d.Protocol == unix.IPPROTO_TCP && (v.newer[d.To] || v.older[d.To])
}
