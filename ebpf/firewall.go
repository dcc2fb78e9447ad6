package ebpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// A Firewall lets the processes of some cgroups open TCP connections to the
// destinations permitted to them, and make no other use of IP.
type Firewall struct {
	objects firewallObjects
	events  *ringReader[firewallDestination]

	mu   sync.Mutex
	refs map[firewallDestination]int
}

// A Denial is something that the firewall refused.
type Denial struct {
	Cgroup   uint64
	Protocol int            // an IP protocol number
	To       netip.AddrPort // invalid if the socket itself was refused
}

// NewFirewall loads a firewall that guards nothing yet.
func NewFirewall() (*Firewall, error) {
	f := &Firewall{refs: map[firewallDestination]int{}}
	err := loadFirewallObjects(&f.objects, nil)
	if err != nil {
		return nil, fmt.Errorf("load eBPF firewall: %w", err)
	}
	f.events, err = newRingReader[firewallDestination](f.objects.PaddockEvents, f.objects.PaddockDropped)
	if err != nil {
		_ = f.objects.Close()
		return nil, err
	}
	return f, nil
}

// Guard applies the firewall to the sockets that are from now on created in a
// version 2 cgroup, given as an open directory. It lasts as long as the cgroup:
// neither Close nor the death of this process lifts it.
func (f *Firewall) Guard(cgroup *os.File) error {
	for hook, program := range map[ebpf.AttachType]*ebpf.Program{
		ebpf.AttachCGroupInetSockCreate: f.objects.PaddockSocket,
		ebpf.AttachCGroupInet4Connect:   f.objects.PaddockConn4,
		ebpf.AttachCGroupInet6Connect:   f.objects.PaddockConn6,
		ebpf.AttachCGroupUDP4Sendmsg:    f.objects.PaddockSend4,
		ebpf.AttachCGroupUDP6Sendmsg:    f.objects.PaddockSend6,
	} {
		// Not a bpf_link, which would detach when its descriptor closed.
		err := link.RawAttachProgram(link.RawAttachProgramOptions{
			Target: int(cgroup.Fd()), Program: program, Attach: hook, Flags: unix.BPF_F_ALLOW_MULTI,
		})
		if err != nil {
			return fmt.Errorf("attach eBPF firewall to %s: %w", cgroup.Name(), err)
		}
	}
	return nil
}

// Permit lets the cgroup with the given ID connect to a destination, until every
// caller that permitted it has called release. Open connections are not affected
// by that.
func (f *Firewall) Permit(cgroup uint64, to netip.AddrPort) (release func(), err error) {
	key := firewallDestination{Cgroup: cgroup, Port: uint32(to.Port()), Protocol: unix.IPPROTO_TCP}
	addr := to.Addr().As16()
	for i := range key.Addr {
		key.Addr[i] = binary.NativeEndian.Uint32(addr[4*i:])
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.objects.PaddockPermits.Put(key, uint8(1)); err != nil {
		return nil, fmt.Errorf("permit %s: %w", to, err)
	}
	f.refs[key]++
	return sync.OnceFunc(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.refs[key]--
		if f.refs[key] == 0 {
			delete(f.refs, key)
			_ = f.objects.PaddockPermits.Delete(key) // fails only once the firewall is closed
		}
	}), nil
}

// Watch reports denials, and the number of those that came too fast to report,
// until Flush is called.
func (f *Firewall) Watch(denied func(Denial), lost func(uint64)) error {
	return f.events.run(func(to firewallDestination) {
		d := Denial{Cgroup: to.Cgroup, Protocol: int(to.Protocol)}
		var addr [16]byte
		for i, word := range to.Addr {
			binary.NativeEndian.PutUint32(addr[4*i:], word)
		}
		if to.Port != 0 || addr != [16]byte{} {
			d.To = netip.AddrPortFrom(netip.AddrFrom16(addr).Unmap(), uint16(to.Port))
		}
		denied(d)
	}, lost)
}

// Flush makes Watch return once it has reported all that has happened so far.
func (f *Firewall) Flush() error { return f.events.ring.Flush() }

// Close releases this process's hold on the firewall.
func (f *Firewall) Close() error { return errors.Join(f.events.ring.Close(), f.objects.Close()) }
