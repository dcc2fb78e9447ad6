package egress

import (
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/audit"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A firewall has the kernel refuse whatever the gateway or the machine dials, except for
// the addresses that the gateway has been permitted.
type firewall struct {
	programs  *ebpf.Firewall
	gatewayID uint64 // of its cgroup
	recent    recentPermits
	stop      func() // nil until it is watched
	closing   sync.Once
}

// newFirewall guards the cgroups of a gateway and a machine.
func newFirewall(gateway, machine cgroup.Group) (*firewall, error) {
	gatewayID, err := gateway.ID()
	if err != nil {
		return nil, err
	}
	programs, err := ebpf.NewFirewall(gatewayID)
	if err != nil {
		return nil, err
	}
	f := &firewall{programs: programs, gatewayID: gatewayID}
	if err := f.guard(gateway, machine); err != nil {
		f.close()
		return nil, err
	}
	return f, nil
}

// watch passes each of the kernel's refusals to report, those so far included.
func (f *firewall) watch(c ServiceConfig, report func(record.Event)) {
	onDenial := func(d ebpf.Denial) {
		byGateway := d.Cgroup == f.gatewayID
		if !byGateway || !f.recent.excuses(d) {
			c.Trip(byGateway, "tried to use the network without a permit")
		}
		report(kernelDenial(d, byGateway))
	}
	onLoss := func(n uint64) {
		c.LogEvent(record.Event{Type: record.TypeLost, Source: record.Host, Of: record.TypeNet, Count: n, Reason: "the kernel refused connections faster than they could be recorded"})
	}
	f.stop = audit.Follow(f.programs, func() error { return f.programs.Watch(onDenial, onLoss) }, c.Failed)
}

// close can be repeated.
func (f *firewall) close() {
	f.closing.Do(func() {
		if f.stop != nil {
			f.stop()
		} else {
			_ = f.programs.Close()
		}
	})
}

func (f *firewall) guard(gateway, machine cgroup.Group) error {
	gatewayDir, err := gateway.Open()
	if err != nil {
		return err
	}
	defer gatewayDir.Close()
	machineDir, err := machine.Open()
	if err != nil {
		return err
	}
	defer machineDir.Close()
	return f.programs.Guard(gatewayDir, machineDir)
}

// permit lets the gateway connect to an address until revoke is called.
func (f *firewall) permit(to netip.AddrPort) (revoke func(), err error) {
	f.recent.add(to)
	return f.programs.Permit(to)
}

func kernelDenial(d ebpf.Denial, byGateway bool) record.Event {
	who := "the VMM or agent, which may dial nothing"
	if byGateway {
		who = "the gateway, which may dial only what the supervisor has vetted"
	}
	e := record.Event{
		Type: record.TypeNet, Source: record.Host, Verdict: record.Deny, Code: plan.DenyFirewall,
		Reason: fmt.Sprintf("the kernel refused IP protocol %d to %s", d.Protocol, who),
	}
	if d.To.IsValid() {
		e.Host, e.Port = d.To.Addr().String(), d.To.Port()
	}
	return e
}

// recentPermits remembers where the gateway has lately been permitted to dial. A dial that
// it has given up on can reach the kernel after the permit has gone, and means no harm.
type recentPermits struct {
	mu           sync.Mutex
	newer, older map[netip.AddrPort]bool
}

func (r *recentPermits) add(to netip.AddrPort) {
	const generation = 8192 // twice the permits that the firewall can hold
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.newer == nil || len(r.newer) == generation {
		r.newer, r.older = map[netip.AddrPort]bool{}, r.newer
	}
	r.newer[netip.AddrPortFrom(to.Addr().Unmap().WithZone(""), to.Port())] = true
}

// excuses reports whether a denial to the gateway can be such a dial.
func (r *recentPermits) excuses(d ebpf.Denial) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return d.Protocol == unix.IPPROTO_TCP && (r.newer[d.To] || r.older[d.To])
}
