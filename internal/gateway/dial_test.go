package gateway

import (
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"
)

func listen(t *testing.T) (*net.TCPListener, netip.AddrPort) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l, l.Addr().(*net.TCPAddr).AddrPort()
}

func TestDialPassesOverASilentAddress(t *testing.T) {
	// A listener whose queue is full ignores new connections.
	l, silent := listen(t)
	raw, _ := l.SyscallConn()
	_ = raw.Control(func(fd uintptr) { _ = syscall.Listen(int(fd), 0) })
	for {
		conn, err := net.DialTimeout("tcp", silent.String(), 200*time.Millisecond)
		if err != nil {
			break
		}
		t.Cleanup(func() { _ = conn.Close() })
	}
	_, working := listen(t)

	conn, err := dialFirst(t.Context(), []netip.AddrPort{silent, working})
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if got := conn.RemoteAddr().String(); got != working.String() {
		t.Errorf("connected to %s, want %s", got, working)
	}
}
