//go:build e2e

package egress_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// rogueVariable makes the test binary a rogue, and lists the addresses that it tries.
const rogueVariable = "PADDOCK_TEST_ROGUE"

const roguePort = 7000

// rogue stands for a subverted gateway or VMM, and has more power than either: it is
// root, in the host's network, with no seccomp filter. For each line of input it
// tries every way out, and prints the results as JSON.
func rogue(targets string) {
	fmt.Println(`"ready"`)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		results := map[string]string{}
		for target := range strings.FieldsSeq(targets) {
			for way, err := range waysOut(netip.MustParseAddr(target)) {
				results[way+" to "+target] = fmt.Sprint(err)
			}
		}
		_ = json.NewEncoder(os.Stdout).Encode(results) // the test misses them
	}
}

func waysOut(addr netip.Addr) map[string]error {
	family, to := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: addr.As16(), Port: roguePort})
	if addr.Is4() {
		family, to = unix.AF_INET, &unix.SockaddrInet4{Addr: addr.As4(), Port: roguePort}
	}
	try := func(kind, protocol int, use func(fd int) error) error {
		fd, err := unix.Socket(family, kind, protocol)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return use(fd)
	}
	connect := func(fd int) error { return unix.Connect(fd, to) }
	send := func(flags int) func(int) error {
		return func(fd int) error { return unix.Sendmsg(fd, []byte("rogue"), nil, to, flags) }
	}
	return map[string]error{
		"TCP connect":   try(unix.SOCK_STREAM, 0, connect),
		"TCP fast open": try(unix.SOCK_STREAM, 0, send(unix.MSG_FASTOPEN)),
		"UDP connect":   try(unix.SOCK_DGRAM, 0, connect),
		"UDP sendmsg":   try(unix.SOCK_DGRAM, 0, send(0)),
		"raw socket":    try(unix.SOCK_RAW, unix.IPPROTO_RAW, func(int) error { return nil }),
	}
}

// A rogueProcess is a running rogue.
type rogueProcess struct {
	cgroup  string
	pid     int
	orders  io.Writer
	results *json.Decoder
}

// startRogue starts a rogue and moves it to a cgroup, unless that is "". One that
// started there would be killed by the tripwire, before the firewall had its turn.
func (v victim) startRogue(t *testing.T, cgroup string) rogueProcess {
	t.Helper()
	cmd := exec.Command("/proc/self/exe")
	cmd.Env = []string{fmt.Sprintf("%s=%s ::ffff:%[2]s %s", rogueVariable, v.addrs[0], v.addrs[1])}
	orders, err := cmd.StdinPipe()
	must(t, err)
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() { _, _ = orders.Close(), cmd.Wait() }) // it may have died with its cgroup
	results := json.NewDecoder(stdout)
	must(t, results.Decode(new(any)))
	if cgroup != "" {
		must(t, os.WriteFile(cgroup+"/cgroup.procs", fmt.Append(nil, cmd.Process.Pid), 0))
	}
	return rogueProcess{cgroup, cmd.Process.Pid, orders, results}
}

// want has the rogue try every way out, each with this result.
func (r rogueProcess) want(t *testing.T, want error) {
	t.Helper()
	_, err := fmt.Fprintln(r.orders)
	must(t, err)
	var results map[string]string
	must(t, r.results.Decode(&results))
	must(t, atLeast(1, len(results), "attempts"))
	for attempt, got := range results {
		if got != fmt.Sprint(want) {
			t.Errorf("%s from cgroup %q: got %s, want %v", attempt, r.cgroup, got, want)
		}
	}
}

// A victim is a host that takes TCP and UDP, over IPv4 and IPv6.
type victim struct {
	addrs    []netip.Addr
	accepted *atomic.Int64
	udp      []*net.UDPConn
}

func newVictim(t *testing.T) victim {
	t.Helper()
	h := testbed.Internet.Host(t, "victim.test")
	v := victim{addrs: []netip.Addr{h.Addr, addIPv6(t, h)}, accepted: new(atomic.Int64)}
	for _, addr := range v.addrs {
		port := netip.AddrPortFrom(addr, roguePort)
		go acceptAll(listenTCP(t, h, port), func(net.Conn) { v.accepted.Add(1) })
		v.udp = append(v.udp, listenUDP(t, h, port))
	}
	return v
}

// infiltrate starts a sandbox with a rogue beside its gateway and another beside its
// VMM or agent. The plan even allows the victim: only the supervisor's word opens
// it, for one dial.
func (v victim) infiltrate(t *testing.T, isolation plan.Isolation) (*box, []rogueProcess) {
	t.Helper()
	b := start(t, isolation, curlImage(t), "--allow", fmt.Sprint("victim.test:", roguePort))
	return b, []rogueProcess{v.startRogue(t, b.cgroup(t, "gateway")), v.startRogue(t, b.cgroup(t, "machine"))}
}

// wantUntouched checks that nothing has arrived, and then that a free rogue gets through.
func (v victim) wantUntouched(t *testing.T) {
	t.Helper()
	if n := v.accepted.Load(); n > 0 {
		t.Errorf("the victim saw %d connections", n)
	}
	for _, server := range v.udp {
		wantNoDatagram(t, server)
	}
	v.startRogue(t, "").want(t, nil)
	eventually(t, func() error { return atLeast(3, int(v.accepted.Load()), "connections from the control") })
	for _, server := range v.udp {
		wantText(t, nextDatagram(t, server), "rogue")
	}
}

func TestKernelRefusesARogue(t *testing.T) {
	eachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		v := newVictim(t)
		b, rogues := v.infiltrate(t, isolation)
		// The supervisor would kill the sandbox at the first denial.
		_, supervisor := b.supervisor(t)
		thaw := freeze(t, supervisor)
		for _, r := range rogues {
			r.want(t, unix.EPERM)
		}
		thaw()

		for _, who := range []string{"the gateway", "the VMM"} {
			for _, addr := range v.addrs {
				for _, protocol := range []int{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
					b.wantEvents(t, fmt.Sprintf("deny %s: the kernel refused IP protocol %d to %s", netip.AddrPortFrom(addr, roguePort), protocol, who))
				}
			}
			b.wantEvents(t, fmt.Sprintf("the kernel refused IP protocol %d to %s", unix.IPPROTO_RAW, who))
		}
		b.stop()
		wantText(t, read(t, b.stderr), "tried to use the network without a permit")
		wantText(t, onHost(t, "", testbed.Paddock(t), "policy", "suggest", b.record), "# Left out", "the kernel refused", "allow = []")
		v.wantUntouched(t)
	})
}

// The rogues are outside the supervisor's pid namespace, and so survive it for as
// long as `paddock run` is kept from cleaning up.
func TestFirewallOutlivesTheSupervisor(t *testing.T) {
	isolation := hostSide(t)
	v := newVictim(t)
	b, rogues := v.infiltrate(t, isolation)
	_, supervisor := b.supervisor(t)
	thaw := freeze(t, b.cmd.Process.Pid)
	must(t, syscall.Kill(supervisor, syscall.SIGKILL))
	for _, r := range rogues {
		awaitMembers(t, r.cgroup, r.pid)
		r.want(t, unix.EPERM)
	}
	thaw()
	if status := b.stop(); status != record.ExitFailure {
		t.Errorf("status %d, want %d", status, record.ExitFailure)
	}
	v.wantUntouched(t)
}
