package fleet

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"
)

// faulty returns a cluster whose Nomad agent is mux.
func faulty(t *testing.T, mux *http.ServeMux) *cluster {
	t.Helper()
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	client, err := nomad.NewClient(&nomad.Config{Address: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	return &cluster{client: client}
}

// answer replies to a query, as a server would if index is not zero.
func answer(w http.ResponseWriter, index int, result any) {
	w.Header().Set("X-Nomad-Index", strconv.Itoa(index))
	w.Header().Set("X-Nomad-LastContact", "0")
	w.Header().Set("X-Nomad-KnownLeader", strconv.FormatBool(index > 0))
	_ = json.NewEncoder(w).Encode(result)
}

// A real client is spoilt only by a request within microseconds of the start. This one
// stretches that moment, and refuses a timely request in a way that ends the dialling.
func TestDialLeavesTheNodeAloneUntilTheTaskHasStarted(t *testing.T) {
	var looks, early atomic.Int32
	states := []map[string]*nomad.TaskState{nil, {TaskName: {State: "pending"}}, {TaskName: {State: "running", StartedAt: time.Now()}}}
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/allocation/a", func(w http.ResponseWriter, _ *http.Request) {
		state := states[min(int(looks.Add(1)), len(states))-1]
		answer(w, 1, nomad.Allocation{ID: "a", NodeID: "n", ClientStatus: nomad.AllocClientStatusRunning, TaskStates: state})
	})
	mux.HandleFunc("/v1/client/allocation/a/exec", func(w http.ResponseWriter, _ *http.Request) {
		if int(looks.Load()) < len(states) {
			early.Add(1)
			http.Error(w, "not started yet", http.StatusNotFound)
			return
		}
		http.Error(w, nomad.PermissionDeniedErrorContent, http.StatusForbidden)
	})

	_, err := faulty(t, mux).dial(t.Context(), Sandbox{ID: "a", Task: TaskName})
	if err == nil || !strings.Contains(err.Error(), nomad.PermissionDeniedErrorContent) {
		t.Errorf("got %v, want the node's answer", err)
	}
	if n := early.Load(); n > 0 {
		t.Errorf("the node was asked %d times before the task started", n)
	}
}

func TestOnlyServersCanSayThatASandboxIsGone(t *testing.T) {
	for name, c := range map[string]struct {
		index   int
		listed  []nomad.AllocationListStub
		missing bool
	}{
		"the servers have collected it": {index: 7, missing: true},
		"the agent is stopping":         {},
		"its successor has started":     {index: 7, listed: []nomad.AllocationListStub{{ID: "a"}}},
	} {
		t.Run(name, func(t *testing.T) {
			mux := http.NewServeMux() // which finds no allocation by its ID
			mux.HandleFunc("/v1/allocations", func(w http.ResponseWriter, _ *http.Request) { answer(w, c.index, c.listed) })
			_, _, err := faulty(t, mux).allocation("a", query(t.Context(), "default"))
			if isMissing(err) != c.missing || errors.Is(err, errAgentStopping) == c.missing {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestStoppingAgentIsNotAnEmptyCluster(t *testing.T) {
	for index, want := range []error{errAgentStopping, nil} {
		mux := http.NewServeMux()
		mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { answer(w, index, []string{}) })
		c := faulty(t, mux)
		if _, err := c.list(t.Context(), ""); !errors.Is(err, want) {
			t.Errorf("at index %d, list: got %v, want %v", index, err, want)
		}
		if _, _, err := c.named(t.Context(), "default", "dev"); !errors.Is(err, want) {
			t.Errorf("at index %d, named: got %v, want %v", index, err, want)
		}
	}
}

func TestDialOutlastsAStoppingAgent(t *testing.T) {
	var lists atomic.Int32
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/allocations", func(w http.ResponseWriter, _ *http.Request) { answer(w, int(lists.Add(1))-1, []string{}) })
	if _, err := faulty(t, mux).dial(t.Context(), Sandbox{ID: "a"}); !errors.Is(err, ErrEnded) || lists.Load() != 2 {
		t.Errorf("got %v after %d lists, want the end of the sandbox after the servers' own", err, lists.Load())
	}
}
