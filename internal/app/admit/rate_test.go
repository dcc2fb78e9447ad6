package admit_test

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/admit"
)

func TestEachAddressHasItsOwnRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		proxy := admit.NewProxy(admit.Config{Rate: 2, Log: slog.New(slog.DiscardHandler)})
		// read counts the requests that get as far as their bodies, which are not JSON.
		read := func(from string) (n int) {
			for range 50 {
				request, reply := httptest.NewRequestWithContext(t.Context(), http.MethodPut, "/v1/jobs", strings.NewReader("x")), httptest.NewRecorder()
				request.RemoteAddr = from
				if proxy.ServeHTTP(reply, request); reply.Code == http.StatusBadRequest {
					n++
				} else if reply.Code != http.StatusTooManyRequests || reply.Header().Get("Retry-After") == "" {
					t.Fatalf("got %d %v", reply.Code, reply.Header())
				}
			}
			return n
		}
		for i, step := range []struct {
			after time.Duration
			from  string
			want  int
		}{
			{0, "127.0.0.1:1", 20},
			{0, "127.0.0.1:2", 0},
			{0, "127.0.0.2:1", 20},
			{9 * time.Second, "127.0.0.1:1", 18},
			{2 * time.Second, "127.0.0.1:1", 4}, // not forgotten with the idle
			{time.Hour, "127.0.0.1:1", 20},
		} {
			time.Sleep(step.after)
			if got := read(step.from); got != step.want {
				t.Errorf("step %d: %d requests were read, want %d", i, got, step.want)
			}
		}
	})
}
