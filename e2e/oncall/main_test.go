//go:build e2e

// Package oncall_test contains and steers running sandboxes, on this machine and on a cluster.
package oncall_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

func TestMain(m *testing.M) { target.Main(m) }

// curlImage has a shell and curl.
func curlImage(t *testing.T) string {
	return target.Image(t, "curl", func() (v1.Image, error) {
		base, err := testimage.Busybox()
		must(t, err)
		return testimage.WithPrograms(base, "/usr/bin/curl")
	})
}

// A site is an HTTPS server. A request for /stream is answered for as long as its connection and the test last.
type site struct {
	*testbed.Host
	streams atomic.Int64
}

func serve(t *testing.T, network testbed.Network, name string) *site {
	s := &site{Host: network.Host(t, name)}
	must(t, s.ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "hello from %s, with a secret: %t\n", name, r.Header.Get("Authorization") != "")
		if r.URL.Path == "/stream" {
			s.streams.Add(1)
			defer s.streams.Add(-1)
			_ = http.NewResponseController(w).Flush()
			select {
			case <-r.Context().Done():
			case <-t.Context().Done():
			}
		}
	})))
	return s
}

func (s *site) awaitStreams(t *testing.T, want int64) {
	t.Helper()
	eventually(t, func() error {
		if got := s.streams.Load(); got != want {
			return fmt.Errorf("%s has %d open streams, want %d", s.Name, got, want)
		}
		return nil
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, try func() error) {
	t.Helper()
	must(t, testbed.Await(t.Context(), 30*time.Second, try))
}

func lacking(got string, phrases ...string) error {
	for _, phrase := range phrases {
		if !strings.Contains(got, phrase) {
			return fmt.Errorf("%q is missing from:\n%s", phrase, got)
		}
	}
	return nil
}
