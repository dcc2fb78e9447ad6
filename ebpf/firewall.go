package ebpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// maxPermits is how many destinations a sandbox may be permitted at once.
const maxPermits = 4096

// A Firewall lets a sandbox's gateway open TCP connections to the destinations permitted to
// it. The sandbox's guarded cgroups can make no other use of IP.
type Firewall struct {
	events  *feed[firewallDestination]
	permits *ebpf.Map

	mu   sync.Mutex
	refs map[firewallDestination]int
}

// A Denial is something that the firewall refused.
type Denial struct {
	Cgroup   uint64
	Protocol int            // an IP protocol number
	To       netip.AddrPort // invalid if the socket itself was refused
}

func firewallFamily() family {
	return family{
		name: "firewall", version: [][]byte{_FirewallBytes}, load: loader(loadFirewall),
		keyed: []string{firewallMapPaddockPermits}, others: []string{firewallMapPaddockOwners},
	}
}

// NewFirewall takes the ID of the gateway's version 2 cgroup. It guards nothing yet.
func NewFirewall(gateway uint64) (*Firewall, error) { return newFirewall(hostStore, gateway) }

func newFirewall(s store, gateway uint64) (*Firewall, error) {
	events, err := openFeed[firewallDestination](s, firewallFamily(), gateway)
	if err != nil {
		return nil, err
	}
	f := &Firewall{events: events, refs: map[firewallDestination]int{}}
	f.permits, err = ebpf.NewMap(&ebpf.MapSpec{
		Name: "paddock_permit", Type: ebpf.Hash, Flags: unix.BPF_F_NO_PREALLOC,
		KeySize: uint32(unsafe.Sizeof(firewallDestination{})), ValueSize: 1, MaxEntries: maxPermits,
	})
	if err == nil {
		err = events.put(firewallMapPaddockPermits, gateway, f.permits)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start the eBPF firewall: %w", err), f.Close())
	}
	return f, nil
}

// Guard applies the firewall to the sockets that are from now on created in some
// version 2 cgroups, given as open directories. It lasts as long as they do:
// neither Close nor the death of this process lifts it.
func (f *Firewall) Guard(cgroups ...*os.File) error {
	for hook, name := range map[ebpf.AttachType]string{
		ebpf.AttachCGroupInetSockCreate: firewallProgPaddockSocket,
		ebpf.AttachCGroupInet4Connect:   firewallProgPaddockConn4,
		ebpf.AttachCGroupInet6Connect:   firewallProgPaddockConn6,
		ebpf.AttachCGroupUDP4Sendmsg:    firewallProgPaddockSend4,
		ebpf.AttachCGroupUDP6Sendmsg:    firewallProgPaddockSend6,
	} {
		if err := f.attach(name, hook, cgroups); err != nil {
			return fmt.Errorf("attach the eBPF firewall: %w", err)
		}
	}
	for _, cgroup := range cgroups {
		var stat unix.Stat_t // whose inode is the cgroup's ID
		err := unix.Fstat(int(cgroup.Fd()), &stat)
		if err == nil {
			err = f.events.maps[firewallMapPaddockOwners].Update(stat.Ino, f.events.sandbox, ebpf.UpdateExist)
		}
		if err != nil {
			return fmt.Errorf("give %s its eBPF firewall: %w", cgroup.Name(), err)
		}
	}
	return nil
}

func (f *Firewall) attach(name string, hook ebpf.AttachType, cgroups []*os.File) error {
	program, err := f.events.openProgram(name)
	if err != nil {
		return err
	}
	defer program.Close()
	for _, cgroup := range cgroups {
		// Not a bpf_link, which would detach when its descriptor closed.
		err := link.RawAttachProgram(link.RawAttachProgramOptions{
			Target: int(cgroup.Fd()), Program: program, Attach: hook, Flags: unix.BPF_F_ALLOW_MULTI,
		})
		if err != nil {
			return fmt.Errorf("%s: %w", cgroup.Name(), err)
		}
	}
	return nil
}

// Permit lets the gateway connect to a destination, until every caller that permitted
// it has called release. Open connections are not affected by that.
func (f *Firewall) Permit(to netip.AddrPort) (release func(), err error) {
	key := firewallDestination{Cgroup: f.events.sandbox, Port: uint32(to.Port()), Protocol: unix.IPPROTO_TCP}
	addr := to.Addr().As16()
	for i := range key.Addr {
		key.Addr[i] = binary.NativeEndian.Uint32(addr[4*i:])
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.permits.Put(key, uint8(1)); err != nil {
		return nil, fmt.Errorf("permit %s: %w", to, err)
	}
	f.refs[key]++
	return sync.OnceFunc(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.refs[key]--
		if f.refs[key] == 0 {
			delete(f.refs, key)
			_ = f.permits.Delete(key) // fails only once the firewall is closed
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

// Close withdraws every permit. The guarded cgroups stay guarded.
func (f *Firewall) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return errors.Join(f.events.close(), f.permits.Close())
}
