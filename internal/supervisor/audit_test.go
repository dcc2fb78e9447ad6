package supervisor

import (
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/ebpf"
)

func TestSilence(t *testing.T) {
	const never = 100_000
	for name, c := range map[string]struct {
		cpus       float64
		heardEvery int // ticks
		stoppedAt  int
	}{
		"busy and silent":            {1, never, 15},
		"many CPUs and silent":       {64, never, 15},
		"throttled and silent":       {0.01, never, 1500},
		"busy and heard":             {64, 4, never},
		"throttled and rarely heard": {0.01, 600, never},
		"frozen":                     {0, never, never},
	} {
		var quiet silence
		tick := 1
		for tick < never && !quiet.tick(tick%c.heardEvery == 0, time.Duration(tick)*time.Duration(c.cpus*float64(silenceTick))) {
			tick++
		}
		if tick != c.stoppedAt {
			t.Errorf("%s: stopped at tick %d, want %d", name, tick, c.stoppedAt)
		}
	}
}

func TestVetted(t *testing.T) {
	var v vetted
	dial := func(to string) ebpf.Denial {
		return ebpf.Denial{Protocol: unix.IPPROTO_TCP, To: netip.MustParseAddrPort(to)}
	}
	v.add(netip.MustParseAddrPort("[::ffff:192.0.2.1]:443"))
	datagram := dial("192.0.2.1:443")
	datagram.Protocol = unix.IPPROTO_UDP
	if !v.excuses(dial("192.0.2.1:443")) || v.excuses(dial("192.0.2.1:80")) || v.excuses(datagram) {
		t.Error("want only TCP to the same address and port excused")
	}
	for port := range uint16(20_000) {
		v.add(netip.AddrPortFrom(netip.MustParseAddr("192.0.2.2"), port))
	}
	if v.excuses(dial("192.0.2.1:443")) || !v.excuses(dial("192.0.2.2:12000")) {
		t.Error("want the oldest permits forgotten, and the last thousands remembered")
	}
}
