package cancelkey

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
)

func TestStoredKeysCancelThroughAProxy(t *testing.T) {
	proxy, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer proxy.Close()
	got := make(chan string, 10)
	go func() {
		for {
			conn, err := proxy.Accept()
			if err != nil {
				return
			}
			in := bufio.NewReader(conn)
			if r, err := http.ReadRequest(in); err == nil {
				_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
				request, _ := io.ReadAll(in)
				got <- r.Host + " " + r.Header.Get("Proxy-Authorization") + " " + string(request)
			}
			_ = conn.Close()
		}
	}()

	dir := filepath.Join(t.TempDir(), "keys[1]")
	key := Key{
		Credential: "orders", Backend: 7, Secret: []byte("open"), Server: "db.test:5432",
		Addrs: []netip.AddrPort{netip.MustParseAddrPort(proxy.Addr().String())}, Proxied: true, ProxyAuthorization: "Basic a",
	}
	store := func(k Key) func() {
		remove, err := k.Store(dir)
		if err != nil {
			t.Fatal(err)
		}
		return remove
	}
	store(key)
	key.Secret = []byte("done")
	store(key)()
	for range 2 { // the second finds nothing
		if err := CancelAll(t.Context(), dir); err != nil {
			t.Fatal(err)
		}
	}
	for range 2 {
		if request := <-got; request != "db.test:5432 Basic a \x00\x00\x00\x10\x04\xd2\x16\x2e\x00\x00\x00\x07open" {
			t.Errorf("the proxy got %q", request)
		}
	}

	key.Network = filepath.Join(dir, "gone")
	store(key)
	if err := CancelAll(t.Context(), dir); err == nil || !strings.Contains(err.Error(), `credential "orders" may have left running at db.test:5432`) || len(got) > 0 {
		t.Errorf("with its network gone: %v, and %d more requests", err, len(got))
	}
}
