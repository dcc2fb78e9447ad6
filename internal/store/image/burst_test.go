package image

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

const burst = 12

// awaitPulls waits until so many pulls share the answers about one reference. Each holds
// a shared lock on their directory, and the kernel lists those.
func awaitPulls(s *Store, n int) {
	for range time.Tick(10 * time.Millisecond) {
		locks := string(must(os.ReadFile("/proc/locks")))
		for _, dir := range stored(s, workDir, "*") {
			if info, err := os.Stat(dir); err == nil && strings.Count(locks, fmt.Sprintf(":%d ", info.Sys().(*syscall.Stat_t).Ino)) >= n {
				return
			}
		}
	}
}

func TestABurstSharesItsRequests(t *testing.T) {
	for kind, pull := range map[string]func(*testing.T, *Store, string) error{
		"goroutines": func(t *testing.T, s *Store, ref string) error {
			_, err := s.Pull(t.Context(), ref, nil)
			return err
		},
		"processes": func(t *testing.T, s *Store, ref string) error {
			cmd := exec.CommandContext(t.Context(), must(os.Executable()), ref)
			cmd.Env = append(os.Environ(), "PADDOCK_TEST_STORE="+s.dir)
			return cmd.Run()
		},
	} {
		t.Run(kind, func(t *testing.T) {
			r, s := newFaultyRegistry(t, httptest.NewServer), NewStore(t.TempDir())
			ref := r.push(t, "app", imageOf(files{{Name: "a"}}, files{{Name: "b"}}))
			// The first look-up is shared with nobody who began after it, so there are two, and
			// each may need a ping and a token. A download needs those too, and four files.
			for _, c := range []struct {
				cache string
				most  int32
			}{{"empty", 2*3 + 4*3}, {"full", 3 + 1}} {
				var requests atomic.Int32
				allBegan := sync.OnceFunc(func() { awaitPulls(s, burst) })
				r.withTokens(func(http.ResponseWriter, *http.Request) bool {
					allBegan()
					requests.Add(1)
					return false
				})
				var all sync.WaitGroup
				for range burst {
					all.Go(func() {
						if err := pull(t, s, ref); err != nil {
							t.Error(err)
						}
					})
				}
				all.Wait()
				t.Logf("%d pulls with the cache %s made %d requests", burst, c.cache, requests.Load())
				if requests.Load() > c.most {
					t.Errorf("want at most %d", c.most)
				}
			}
		})
	}
}

func TestStartsInARowAskOnceEach(t *testing.T) {
	r, dir := newFaultyRegistry(t, httptest.NewServer), t.TempDir()
	ref := r.push(t, "app", imageOf(files{{Name: "a"}}))
	mustPull(t, NewStore(dir), ref)
	var requests atomic.Int32
	r.withTokens(func(http.ResponseWriter, *http.Request) bool {
		requests.Add(1)
		return false
	})
	for range burst {
		mustPull(t, NewStore(dir), ref)
	}
	if got := requests.Load(); got != 2+burst {
		t.Errorf("%d pulls made %d requests, want a ping, a token and a HEAD each", burst, got)
	}
}
