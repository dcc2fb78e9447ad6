package egress

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/ebpf"
)

func TestRecentPermitsExcuseALateDial(t *testing.T) {
	var v recentPermits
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
