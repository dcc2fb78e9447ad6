package fleet

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"
)

// A real client is spoilt only by a request within microseconds of the start. This one
// stretches that moment, and refuses a timely request in a way that ends the dialling.
func TestDialLeavesTheNodeAloneUntilTheTaskHasStarted(t *testing.T) {
	var looks, early atomic.Int32
	states := []map[string]*nomad.TaskState{nil, {TaskName: {State: "pending"}}, {TaskName: {State: "running", StartedAt: time.Now()}}}
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/allocation/a", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Nomad-Index", "1")
		w.Header().Set("X-Nomad-LastContact", "0")
		state := states[min(int(looks.Add(1)), len(states))-1]
		_ = json.NewEncoder(w).Encode(nomad.Allocation{ID: "a", NodeID: "n", ClientStatus: nomad.AllocClientStatusRunning, TaskStates: state})
	})
	mux.HandleFunc("/v1/client/allocation/a/exec", func(w http.ResponseWriter, _ *http.Request) {
		if int(looks.Load()) < len(states) {
			early.Add(1)
			http.Error(w, "not started yet", http.StatusNotFound)
			return
		}
		http.Error(w, nomad.PermissionDeniedErrorContent, http.StatusForbidden)
	})
	server := httptest.NewServer(mux)
	defer server.Close()
	client, err := nomad.NewClient(&nomad.Config{Address: server.URL})
	if err != nil {
		t.Fatal(err)
	}

	_, err = (&cluster{client: client}).dial(t.Context(), Sandbox{ID: "a", Task: TaskName})
	if err == nil || !strings.Contains(err.Error(), nomad.PermissionDeniedErrorContent) {
		t.Errorf("got %v, want the node's answer", err)
	}
	if n := early.Load(); n > 0 {
		t.Errorf("the node was asked %d times before the task started", n)
	}
}
