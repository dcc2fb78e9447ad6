package client

import (
	"errors"
	"net/http"
	"sync/atomic"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/testutil/faulty"
)

func TestNodeIsAskedOnlyOnceATaskHasBeenTried(t *testing.T) {
	for name, c := range map[string]struct {
		states map[string]*nomad.TaskState
		task   string
		asked  bool
	}{
		"just placed":        {},
		"starting":           {states: map[string]*nomad.TaskState{"a": {State: "pending"}}},
		"behind another":     {states: map[string]*nomad.TaskState{"a": {State: "pending"}, "b": {State: "running"}}, task: "a"},
		"running":            {states: map[string]*nomad.TaskState{"a": {State: "running"}}, asked: true},
		"waiting to restart": {states: map[string]*nomad.TaskState{"a": {State: "pending", Restarts: 1}}, asked: true},
	} {
		t.Run(name, func(t *testing.T) {
			var asked atomic.Bool
			client := faulty.Agent(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				asked.Store(true)
				faulty.Answer(w, 1, nil)
			}))
			alloc := &nomad.AllocationListStub{ID: "a", ClientStatus: nomad.AllocClientStatusPending, TaskStates: c.states}
			_, err := (&cluster{api: client}).openAllocRecord(t.Context(), alloc, records.Query{Task: c.task})
			if !errors.Is(err, ErrNotYet) || asked.Load() != c.asked {
				t.Errorf("got %v, and the node was asked: %t", err, asked.Load())
			}
		})
	}
}
