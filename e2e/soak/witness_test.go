//go:build e2e && slow

package soak_test

import (
	"crypto/rand"
	"fmt"
	"maps"
	"net/http"
	"net/http/httputil"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

// A witness is the servers that tasks call. It knows what they did without asking
// Paddock or Nomad.
type witness struct {
	secret    string
	forbidden *testbed.Host

	mu     sync.Mutex
	byTask map[string]*testimony
}

// A testimony is what the witness saw of one task.
type testimony struct {
	span                       // from its first word to its last
	runs       map[string]bool // each run of the script makes up a name
	words      map[string]int
	authorized bool // its request to the API had the secret
}

func newWitness(t *testing.T) *witness {
	w := &witness{secret: rand.Text(), forbidden: testbed.Internet.Host(t, "forbidden.test"), byTask: map[string]*testimony{}}

	diary := http.NewServeMux()
	diary.HandleFunc("/{task}/{run}/{word}", func(_ http.ResponseWriter, r *http.Request) {
		if request, _ := httputil.DumpRequest(r, true); strings.Contains(string(request), w.secret) {
			t.Errorf("task %s sent the secret to a host that it is not for", r.PathValue("task"))
		}
		w.note(r.PathValue("task"), func(seen *testimony) {
			seen.to = time.Now()
			if seen.from.IsZero() {
				seen.from = seen.to
			}
			seen.runs[r.PathValue("run")] = true
			seen.words[r.PathValue("word")]++
		})
	})
	must(t, testbed.Internet.Host(t, "witness.test").ServeHTTP(80, diary))

	api := http.NewServeMux()
	api.HandleFunc("/{task}", func(reply http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+w.secret {
			t.Errorf("a request of task %s went out without the secret", r.PathValue("task"))
			return
		}
		w.note(r.PathValue("task"), func(seen *testimony) { seen.authorized = true })
		fmt.Fprintln(reply, "your key is", w.secret) // which the task prints, if it gets it
	})
	must(t, testbed.Internet.Host(t, "api.test").ServeHTTPS(443, api))

	// The one connection that this host ever gets shows that it would count another.
	must(t, w.forbidden.ServeHTTP(80, http.NotFoundHandler()))
	reply, err := testbed.Client().Get("http://forbidden.test")
	must(t, err)
	must(t, reply.Body.Close())
	return w
}

func (w *witness) note(task string, f func(*testimony)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.byTask[task] == nil {
		w.byTask[task] = &testimony{runs: map[string]bool{}, words: map[string]int{}}
	}
	f(w.byTask[task])
}

// testify returns what has been seen of a task so far.
func (w *witness) testify(task string) (seen testimony) {
	w.note(task, func(so *testimony) {
		seen = testimony{so.span, maps.Clone(so.runs), maps.Clone(so.words), so.authorized}
	})
	return seen
}
