package admit_test

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/app/admit"
	"github.com/paddock-sandbox/paddock/policy"
)

// A target such as a:b has no path, and Go's client would send b as the whole target.
func TestEveryFormOfRequestTargetIsJudgedOrRefused(t *testing.T) {
	var registered atomic.Bool
	nomad := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v1/jobs" {
			registered.Store(true)
		}
		_, _ = io.WriteString(w, "{}")
	}))
	defer nomad.Close()
	address, err := url.Parse(nomad.URL)
	must(t, err)
	loaded := rules(t)
	proxy := httptest.NewServer(admit.NewProxy(admit.Config{
		Nomad: address, Log: slog.New(slog.DiscardHandler),
		Policy: func() (*policy.Policy, error) { return loaded, nil },
	}))
	defer proxy.Close()

	const good, bad = `{"Job":` + goodJob + `}`, `{"Job":{"ID":"j","TaskGroups":[{"Tasks":[{"Driver":"raw_exec"}]}]}}`
	for _, c := range []struct {
		target, body string
		status       int
	}{
		{"/v1/jobs", good, 200},
		{"/v1/jobs", bad, 400},
		{nomad.URL + "/v1/jobs", good, 200},
		{nomad.URL + "/v1/jobs", bad, 400},
		{"a:" + nomad.URL + "/v1/jobs", bad, 400},
		{"a:b:/v1/jobs", bad, 400},
	} {
		conn, err := net.Dial("tcp", proxy.Listener.Addr().String())
		must(t, err)
		_, err = fmt.Fprintf(conn, "PUT %s HTTP/1.1\r\nHost: proxy\r\nContent-Length: %d\r\n\r\n%s", c.target, len(c.body), c.body)
		must(t, err)
		reply, err := http.ReadResponse(bufio.NewReader(conn), nil)
		must(t, err)
		_, _ = reply.Body.Close(), conn.Close()
		if reached := registered.Swap(false); reply.StatusCode != c.status || reached != (c.status == 200) {
			t.Errorf("%s: got %d, want %d; registered: %t", c.target, reply.StatusCode, c.status, reached)
		}
	}
}
