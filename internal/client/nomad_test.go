package client

import (
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/testutil/faulty"
)

// A real client is spoilt only by a request within microseconds of the start. This one
// stretches that moment, and refuses a timely request in a way that ends the dialling.
func TestDialLeavesTheNodeAloneUntilTheTaskHasStarted(t *testing.T) {
	var looks, early atomic.Int32
	states := []map[string]*nomad.TaskState{nil, {taskName: {State: "pending"}}, {taskName: {State: "running", StartedAt: time.Now()}}}
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/allocation/a", func(w http.ResponseWriter, _ *http.Request) {
		state := states[min(int(looks.Add(1)), len(states))-1]
		faulty.Answer(w, 1, nomad.Allocation{ID: "a", NodeID: "n", ClientStatus: nomad.AllocClientStatusRunning, TaskStates: state})
	})
	mux.HandleFunc("/v1/client/allocation/a/exec", func(w http.ResponseWriter, _ *http.Request) {
		if int(looks.Load()) < len(states) {
			early.Add(1)
			http.Error(w, "not started yet", http.StatusNotFound)
			return
		}
		http.Error(w, nomad.PermissionDeniedErrorContent, http.StatusForbidden)
	})

	_, err := (&cluster{api: faulty.Agent(t, mux)}).Dial(t.Context(), Info{ID: "a", Task: taskName})
	if err == nil || !strings.Contains(err.Error(), nomad.PermissionDeniedErrorContent) {
		t.Errorf("got %v, want the node's answer", err)
	}
	if n := early.Load(); n > 0 {
		t.Errorf("the node was asked %d times before the task started", n)
	}
}

func TestDialRefreshesANodeThatMissedTheStart(t *testing.T) {
	var signals atomic.Int32
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/allocation/a", func(w http.ResponseWriter, _ *http.Request) {
		states := map[string]*nomad.TaskState{taskName: {State: "running", StartedAt: time.Now()}}
		faulty.Answer(w, 1, nomad.Allocation{ID: "a", NodeID: "n", ClientStatus: nomad.AllocClientStatusRunning, TaskStates: states})
	})
	mux.HandleFunc("/v1/client/allocation/a/signal", func(w http.ResponseWriter, _ *http.Request) {
		signals.Add(1)
		faulty.Answer(w, 1, struct{}{})
	})
	mux.HandleFunc("/v1/client/allocation/a/exec", func(w http.ResponseWriter, _ *http.Request) {
		if signals.Load() == 0 {
			http.Error(w, `task "sandbox" not started yet.`, http.StatusNotFound)
			return
		}
		http.Error(w, nomad.PermissionDeniedErrorContent, http.StatusForbidden) // which ends the dialling
	})

	_, err := (&cluster{api: faulty.Agent(t, mux)}).Dial(t.Context(), Info{ID: "a", Task: taskName})
	if err == nil || !isForbidden(err) || signals.Load() != 1 {
		t.Errorf("got %v after %d signals, want the node's next answer after one", err, signals.Load())
	}
}

func TestStoppingAgentIsNotAnEmptyCluster(t *testing.T) {
	for index, want := range []error{errNoAnswer, nil} {
		mux := http.NewServeMux()
		mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { faulty.Answer(w, index, []string{}) })
		c := cluster{api: faulty.Agent(t, mux)}
		if _, err := c.List(t.Context(), ""); !errors.Is(err, want) {
			t.Errorf("at index %d, list: got %v, want %v", index, err, want)
		}
		if _, _, err := c.Named(t.Context(), "default", "dev"); !errors.Is(err, want) {
			t.Errorf("at index %d, named: got %v, want %v", index, err, want)
		}
	}
}

func TestDialOutlastsAStoppingAgent(t *testing.T) {
	var lists atomic.Int32
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/allocations", func(w http.ResponseWriter, _ *http.Request) { faulty.Answer(w, int(lists.Add(1))-1, []string{}) })
	if _, err := (&cluster{api: faulty.Agent(t, mux)}).Dial(t.Context(), Info{ID: "a"}); !errors.Is(err, ErrEnded) || lists.Load() != 2 {
		t.Errorf("got %v after %d lists, want the end of the sandbox after the servers' own", err, lists.Load())
	}
}
