package testbed

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// Machines is the range of the addresses at both ends of machines' veth pairs.
const Machines Network = "10.98.0.0/16"

// Hub is the testbed's own address, as every machine reaches it.
const Hub = "10.98.0.1"

// OpenHub gives the testbed that address. It can be repeated.
var OpenHub = sync.OnceValue(func() error {
	if !entered {
		return errNotEntered
	}
	return linkUp("lo", Hub+"/32")
})

var machineCount atomic.Uint32

// A Machine is a network namespace with a veth pair to the testbed's, which leads no further.
type Machine struct {
	Network *os.File
	Addr    netip.Addr

	vethName string
}

// NewMachine must not overlap a check for leaks.
func NewMachine() (*Machine, error) {
	if !entered {
		return nil, errNotEntered
	}
	n := machineCount.Add(1)
	router := Machines.addr(4*n + 1)
	m := &Machine{Addr: Machines.addr(4*n + 2), vethName: fmt.Sprint("machine", n)}
	ownDevices[m.vethName] = true
	err := thread.Do(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		m.Network, err = os.Open("/proc/thread-self/ns/net")
		if err != nil {
			return err
		}
		veth := netlink.NewVeth(netlink.NewLinkAttrs())
		veth.Name, veth.PeerName, veth.PeerNamespace = m.vethName, m.vethName, netlink.NsPid(os.Getpid())
		if err := errors.Join(netlink.LinkAdd(veth), linkUp("lo"), linkUp(m.vethName, m.Addr.String()+"/30")); err != nil {
			return err
		}
		return netlink.RouteAdd(&netlink.Route{Gw: router.AsSlice()})
	})
	if err != nil {
		return nil, fmt.Errorf("make a machine: %w", err)
	}
	return m, linkUp(m.vethName, router.String()+"/30")
}

// Resolve gives the machine a name server that knows some hosts, until the test ends.
func (m *Machine) Resolve(t testing.TB, hosts ...*Host) error {
	var conn net.PacketConn
	err := thread.InNetwork(m.Network, func() (err error) {
		conn, err = net.ListenPacket("udp", "127.0.0.1:53")
		return err
	})
	if err != nil {
		return err
	}
	t.Cleanup(func() { _ = conn.Close() })
	go dns.ActivateAndServe(nil, conn, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) { //nolint:errcheck // it ends with conn
		reply := new(dns.Msg).SetReply(query)
		reply.RecursionAvailable = true
		for _, h := range hosts {
			if q := query.Question[0]; q.Name == h.Name+"." && q.Qtype == dns.TypeA {
				reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: h.Addr.AsSlice()}}
			}
		}
		_ = w.WriteMsg(reply)
	}))
	return nil
}

// Unplug drops all that the machine sends or is sent, and closes no connection.
func (m *Machine) Unplug() error {
	link, err := netlink.LinkByName(m.vethName)
	if err != nil {
		return err
	}
	return netlink.LinkSetDown(link)
}

// Plug undoes Unplug.
func (m *Machine) Plug() error { return linkUp(m.vethName) }

// Kill ends every process in the machine's network at once, as a loss of power would.
func (m *Machine) Kill() error {
	ours, err := m.Network.Stat()
	if err != nil {
		return err
	}
	// They are stopped first, or each could react to the end of another.
	for _, signal := range []unix.Signal{unix.SIGSTOP, unix.SIGKILL} {
		all, err := Processes()
		if err != nil {
			return err
		}
		for _, p := range all {
			if theirs, err := os.Stat(fmt.Sprintf("/proc/%d/ns/net", p.PID)); err == nil && os.SameFile(ours, theirs) {
				_ = unix.Kill(p.PID, signal) // it may have ended already
			}
		}
	}
	return nil
}

// Close kills what runs on the machine, and removes it.
func (m *Machine) Close() error { return errors.Join(m.Kill(), m.Network.Close()) }
