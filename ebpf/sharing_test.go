package ebpf

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

type testGroup struct {
	dir *os.File
	id  uint64
}

func newGroup(t *testing.T) testGroup {
	group, err := cgroup.At("paddock-test-" + rand.Text())
	must(t, err)
	must(t, group.Create())
	t.Cleanup(func() { must(t, group.Remove(context.Background())) })
	dir, err := group.Open()
	must(t, err)
	t.Cleanup(func() { must(t, dir.Close()) })
	id, err := group.ID()
	must(t, err)
	return testGroup{dir, id}
}

// run starts a shell in the group. It does without clone3, so that other kernels can be tested in a sandbox.
func (g testGroup) run(t *testing.T, script string) (string, error) {
	cmd := exec.CommandContext(t.Context(), "bash", "-c", `echo $$ >/proc/self/fd/3/cgroup.procs && exec "$BASH" -c "$0"`, script)
	cmd.Env = []string{"LC_ALL=C", "PATH=/bin", "HOME=/", "SHELL=/bin/sh"} // or it would look its user up
	cmd.ExtraFiles = []*os.File{g.dir}
	output, err := cmd.CombinedOutput()
	return string(output), err
}

func (g testGroup) expectDial(t *testing.T, to netip.AddrPort, permitted bool) {
	t.Helper()
	output, err := g.run(t, fmt.Sprintf("exec 3<>/dev/tcp/%s/%d", to.Addr(), to.Port()))
	if (err == nil) != permitted || strings.Contains(output, "not permitted") == permitted {
		t.Errorf("got %v and %q, want a dial that is permitted: %t", err, output, permitted)
	}
}

func listen(t *testing.T) netip.AddrPort {
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { must(t, l.Close()) })
	return netip.MustParseAddrPort(l.Addr().String())
}

func guarded(t *testing.T, s store) (f *Firewall, gateway, machine testGroup) {
	gateway, machine = newGroup(t), newGroup(t)
	f, err := newFirewall(s, gateway.id)
	must(t, err)
	must(t, f.Guard(gateway.dir, machine.dir))
	return f, gateway, machine
}

func expectDenials(t *testing.T, f *Firewall, cgroups ...uint64) {
	t.Helper()
	var got []uint64
	must(t, f.Flush())
	must(t, f.Watch(func(d Denial) { got = append(got, d.Cgroup) }, func(n uint64) { t.Errorf("%d denials were lost", n) }))
	if !slices.Equal(got, cgroups) {
		t.Errorf("got denials to the cgroups %v, want %v", got, cgroups)
	}
}

func TestAPermitAndADenialBelongToOneSandbox(t *testing.T) {
	s, to := newStore(t), listen(t)
	first, gateway, machine := guarded(t, s)
	second, otherGateway, _ := guarded(t, s)
	defer second.Close()

	_, err := first.Permit(to)
	must(t, err)
	gateway.expectDial(t, to, true)
	machine.expectDial(t, to, false)
	otherGateway.expectDial(t, to, false)
	expectDenials(t, first, machine.id)
	expectDenials(t, second, otherGateway.id)

	// A sandbox that has all the permits it can leaves room for the others.
	for port := range uint16(maxPermits - 1) {
		_, err := first.Permit(netip.AddrPortFrom(netip.IPv6Loopback(), port))
		must(t, err)
	}
	if _, err := first.Permit(netip.AddrPortFrom(netip.IPv6Loopback(), maxPermits)); err == nil {
		t.Error("one permit too many was given")
	}
	_, err = second.Permit(to)
	must(t, err)
	otherGateway.expectDial(t, to, true)

	must(t, first.Close())
	gateway.expectDial(t, to, false)
	otherGateway.expectDial(t, to, true)
	expectDenials(t, second)
}

func TestAKilledSandboxsPermitsAreNotInherited(t *testing.T) {
	s, to := newStore(t), listen(t)
	bystander, _, _ := guarded(t, s) // or the next sandbox would sweep
	defer bystander.Close()
	killed, gateway, _ := guarded(t, s)
	_, err := killed.Permit(to)
	must(t, err)
	gateway.expectDial(t, to, true)
	kill(t, killed.events)
	must(t, killed.permits.Close())

	heir, err := newFirewall(s, gateway.id)
	must(t, err)
	gateway.expectDial(t, to, false)
	expectDenials(t, heir, gateway.id)

	// Nor does the firewall go with the store's copy.
	must(t, heir.Close())
	must(t, bystander.events.remove(bystander.events.sandbox))
	must(t, os.RemoveAll(bystander.events.dir.Name()))
	gateway.expectDial(t, to, false)
}

func TestATripBelongsToOneSandbox(t *testing.T) {
	s, gateway, machine := newStore(t), newGroup(t), newGroup(t)
	wire, err := newTripwire(s, gateway.id, machine.id)
	must(t, err)
	other, err := newTripwire(s, noCgroup, noCgroup+1)
	must(t, err)
	defer other.Close()
	expectRuns := func(g testGroup, want bool) {
		t.Helper()
		if output, err := g.run(t, "echo ran"); (output == "ran\n") != want || (err == nil) != want {
			t.Errorf("got %v and %q, want a program that runs: %t", err, output, want)
		}
	}

	expectRuns(gateway, false)
	expectRuns(machine, true)
	must(t, wire.ArmMachine())
	expectRuns(machine, false)
	must(t, wire.DisarmMachine())
	expectRuns(machine, true)
	expectRuns(gateway, false)

	for w, want := range map[*Tripwire][]uint64{wire: {gateway.id, machine.id, gateway.id}, other: nil} {
		var got []uint64
		must(t, w.Flush())
		must(t, w.Watch(func(cgroup uint64, _ string) { got = append(got, cgroup) }, func(n uint64) { t.Errorf("%d trips were lost", n) }))
		if !slices.Equal(got, want) {
			t.Errorf("got trips in the cgroups %v, want %v", got, want)
		}
	}
	must(t, wire.Close())
	expectRuns(gateway, true)
}

func TestTheHostsAuditSeesCallsWithARuleAndAnyThatIsRefused(t *testing.T) {
	_, err := os.Stat(hostBTF)
	testenv.Need(t, err == nil, "a kernel with BTF")
	for _, full := range []bool{false, true} {
		s, workload, outside := newStore(t), newGroup(t), newGroup(t)
		audit, err := auditCgroup(s, workload.id, full)
		must(t, err)
		// Not even root may have so many descriptors, and no rule names that call.
		const script = "ulimit -n 4000000000; kill -0 $$"
		for _, g := range []testGroup{outside, workload} {
			_, err := g.run(t, script)
			must(t, err)
		}

		var got [][2]int64
		must(t, audit.Flush())
		must(t, audit.Watch(func(b Batch) error {
			return b.Each(func(e Event) {
				if e.Kind == Call && (e.Call == unix.SYS_PRLIMIT64 || e.Call == unix.SYS_KILL) {
					got = append(got, [2]int64{int64(e.Call), e.Result})
				}
			})
		}))
		if want := [][2]int64{{unix.SYS_PRLIMIT64, -int64(unix.EPERM)}, {unix.SYS_KILL, 0}}; !slices.Equal(slices.Compact(got), want) {
			t.Errorf("got the calls and results %v, want %v", got, want)
		}
		must(t, audit.Close())
	}
}
