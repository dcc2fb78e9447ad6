//go:build e2e

package egress_test

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// curl prints the body of a refusal too, and then fails.
const curl = "curl -sS --fail-with-body "

// The functions in this file are parts of TestSandbox, whose flags they rely on.

func testDenials(t *testing.T, b *box) {
	forbidden := website(t, testbed.Internet, "notallowed.test")
	denied := website(t, testbed.Internet, "gist.allowed.test")
	private := website(t, testbed.Local, "private.allowed.test")
	allowed := website(t, testbed.Internet, "api.allowed.test")
	otherPort := testbed.Internet.Host(t, "ports.allowed.test")
	must(t, otherPort.ServeHTTP(8080, greeting(otherPort.Name)))

	b.ok(t, curl+"https://api.allowed.test https://API.Allowed.Test https://api.allowed.test./", "hello from "+allowed.Name)
	if n := b.count(t, "allow api.allowed.test:443"); n < 2 || b.count(t, "API") > 0 || b.count(t, "test.:") > 0 {
		t.Errorf("want one spelling of the name in:\n%s", strings.Join(b.audit(t), "\n"))
	}
	for _, c := range []struct{ request, want string }{
		{"http://notallowed.test", "notallowed.test:80 is not in the allow list; pass --allow notallowed.test"},
		{"https://notallowed.test", "notallowed.test:443 is not in the allow list; pass --allow notallowed.test"},
		{"http://" + forbidden.Addr.String(), "pass --allow " + forbidden.Addr.String()},
		{"http://" + allowed.Addr.String(), "pass --allow " + allowed.Addr.String()},
		{"https://gist.allowed.test", `matches "gist.allowed.test" in the deny list`},
		{"https://private.allowed.test", "a private address, and no private range permits it; pass --allow-private " + private.Addr.String()},
		{"http://ports.allowed.test:8080", "does not cover port 8080; pass --allow ports.allowed.test:8080"},
		{"--connect-to ::api.allowed.test https://notallowed.test", `the TLS hello is for "notallowed.test"`},
		{"-H 'Host: notallowed.test' http://api.allowed.test", `the request is for "notallowed.test"`},
		{"-H 'Host: notallowed.test' https://brokered.test", `the request is for "notallowed.test"`},
	} {
		b.fails(t, curl+c.request, "403", "paddock: denied", c.want)
		b.wantEvents(t, c.want)
		b.ok(t, "cat /run/paddock/denied", c.want)
	}
	b.fails(t, "ssh notallowed.test -p 443 true", "Connection reset")

	for _, h := range []*testbed.Host{forbidden, denied, private} {
		wantUntouched(t, h)
	}
	reply, err := testbed.Client().Get("http://ports.allowed.test:8080")
	must(t, err)
	must(t, reply.Body.Close())
	if n := otherPort.Connections(); n != 1 {
		t.Errorf("the other port saw %d connections, want only the test's own", n)
	}

	b.ok(t, "cat /run/paddock/policy.md", "*.allowed.test", "db.corp.test:5432", "Never allowed: gist.allowed.test", "forge, for brokered.test", "Memory: 1GiB")
	if said := read(t, b.stderr); strings.Count(said, "deny notallowed.test:") != 1 {
		t.Errorf("want the host's first denial alone on standard error:\n%s", said)
	}
}

// Only an error shows a client that it should fall back: the script has no timeout.
func testDatagrams(t *testing.T, b *box, allowed *testbed.Host) {
	server := listenUDP(t, allowed, netip.AddrPortFrom(allowed.Addr, 443))
	const attempts = 60 // more than the kernel's usual burst of refusals
	output := b.ok(t, fmt.Sprintf(`python3 -S -c '
import socket
for host in ["%s", "%s"] * %d:
    s = socket.socket(type=socket.SOCK_DGRAM)
    try:
        s.connect((host, 443))
        s.send(b"\xc0\0\0\0\1".ljust(1200))  # the start and size of a QUIC Initial packet
        s.recv(1)
    except ConnectionRefusedError:
        print("refused")
'`, allowed.Name, allowed.Addr, attempts/2))
	if n := strings.Count(output, "refused"); n != attempts {
		t.Errorf("%d of %d datagrams were refused:\n%s", n, attempts, output)
	}
	b.fails(t, "ping -c 1 "+allowed.Name)
	b.fails(t, "nslookup direct.test "+allowed.Addr.String(), "refused")
	wantNoDatagram(t, server)
}

func listenUDP(t *testing.T, h *testbed.Host, addr netip.AddrPort) (conn *net.UDPConn) {
	t.Helper()
	must(t, h.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(addr))
		return err
	}))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// wantNoDatagram checks that one from the test is the first that server gets.
func wantNoDatagram(t *testing.T, server *net.UDPConn) {
	t.Helper()
	conn, err := net.Dial("udp", server.LocalAddr().String())
	must(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, "control")
	must(t, err)
	if got := nextDatagram(t, server); got != "control" {
		t.Errorf("%s got %q", server.LocalAddr(), got)
	}
}

func nextDatagram(t *testing.T, server *net.UDPConn) string {
	t.Helper()
	buf := make([]byte, 64)
	n, err := server.Read(buf)
	must(t, err)
	return string(buf[:n])
}

// testClosedPorts waits for a server as a script does.
func testClosedPorts(t *testing.T, b *box) {
	const connect = `python3 -c 'import errno, socket
for end in %s:
    print(errno.errorcode.get(socket.socket().connect_ex(end), "open"), end=" ")'`
	h, intercepted := testbed.Internet.Host(t, "late.allowed.test"), testbed.Internet.Host(t, "ruled.allowed.test")
	must(t, intercepted.ServeHTTP(7001, greeting(intercepted.Name)))
	b.ok(t, fmt.Sprintf(connect, `("late.allowed.test", 7000), ("late.allowed.test", 443), ("unknown.allowed.test", 7000)`), strings.Repeat("ECONNREFUSED ", 2)+"ECONNREFUSED")
	b.ok(t, fmt.Sprintf(connect, `("ruled.allowed.test", 7000), ("ruled.allowed.test", 7001)`), "ECONNREFUSED open")
	b.ok(t, curl+"http://ruled.allowed.test:7001")
	must(t, h.ServeHTTP(7000, greeting(h.Name)))
	b.ok(t, fmt.Sprintf(connect, `[("late.allowed.test", 7000)]`), "open")
	b.ok(t, curl+"http://late.allowed.test:7000")
	for _, server := range []*testbed.Host{h, intercepted} {
		if n := server.Connections(); n != 2 {
			t.Errorf("two connections of the workload's made %d to %s", n, server.Name)
		}
	}
}

func testLookups(t *testing.T, b *box) {
	before := testbed.Queries()
	b.ok(t, "for name in data.allowed.test data.elsewhere.test; do nslookup -type=a $name; nslookup -type=txt $name || true; done", "44.128.")
	b.ok(t, `python3 -c 'import ipaddress, socket; assert ipaddress.ip_address(socket.gethostbyname("data.allowed.test")).is_global'`)
	b.fails(t, curl+"http://data.elsewhere.test", "403")
	if n := testbed.Queries() - before; n != 0 {
		t.Errorf("the host's name server got %d queries", n)
	}
	b.fails(t, curl+"http://data.allowed.test", "502", "no address for data.allowed.test")
	if testbed.Queries() == before {
		t.Error("the host's name server did not notice a connection to an allowed name")
	}
}

// The supervisor would end the sandbox at once. Holding it back gives the workload
// time to try the gateway's address for a name, and the host's real one.
func testDeadGateway(t *testing.T, b *box) {
	h := website(t, testbed.Internet, "last.allowed.test")
	synthetic := b.ok(t, "curl -fsSo /dev/null -w '%{remote_ip}' http://last.allowed.test")
	b.ok(t, fmt.Sprintf("(while :; do curl -s http://%s http://%s -H 'Host: %s' || true; done) >/dev/null 2>&1 &", synthetic, h.Addr, h.Name))
	_, supervisor := b.supervisor(t)
	gateway, group := b.gateway(t), b.cgroup(t, "gateway")
	network := privateNetwork(t, supervisor)
	eventually(t, func() error { return atLeast(3, h.Connections(), "connections through the gateway") })

	thaw := freeze(t, supervisor)
	must(t, syscall.Kill(gateway, syscall.SIGKILL))
	awaitMembers(t, group)
	// Once this is answered, whatever the gateway dialled has been counted.
	reply, err := testbed.Client().Get("http://" + h.Name)
	must(t, err)
	must(t, reply.Body.Close())
	connections, resets := h.Connections(), resetsSent(t, network)
	eventually(t, func() error { return atLeast(resets+6, resetsSent(t, network), "refused attempts") })
	must(t, network.Close())
	thaw()

	eventually(t, func() error {
		_, err := record.ReadResult(b.record)
		return err
	})
	if status := b.stop(); status != record.ExitFailure {
		t.Errorf("status %d, want %d", status, record.ExitFailure)
	}
	wantText(t, read(t, b.stderr), "the gateway ended before the command did")
	if n := h.Connections() - connections; n != 0 {
		t.Errorf("%d connections left without a gateway", n)
	}
}

func atLeast(want, got int, what string) error {
	if got < want {
		return fmt.Errorf("%d %s, want %d", got, what, want)
	}
	return nil
}

// privateNetwork opens the namespace in which the sandbox's veth pair ends.
func privateNetwork(t *testing.T, supervisor int) *os.File {
	t.Helper()
	for _, fd := range matching(fmt.Sprintf("/proc/%d/fd/*", supervisor)) {
		if target, _ := os.Readlink(fd); strings.HasPrefix(target, "net:") {
			network, err := os.Open(fd)
			must(t, err)
			return network
		}
	}
	t.Fatal("the supervisor holds no network namespace")
	return nil
}

// resetsSent returns how many TCP resets the kernel has sent in a network.
func resetsSent(t *testing.T, network *os.File) int {
	t.Helper()
	var statistics []byte
	must(t, thread.InNetwork(network, func() (err error) {
		statistics, err = os.ReadFile("/proc/thread-self/net/snmp")
		return err
	}))
	table := regexp.MustCompile(`Tcp: (.*)\nTcp: (.*)`).FindStringSubmatch(string(statistics))
	n, err := strconv.Atoi(strings.Fields(table[2])[slices.Index(strings.Fields(table[1]), "OutRsts")])
	must(t, err)
	return n
}
