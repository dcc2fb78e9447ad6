package client

import (
	"errors"
	"net/http"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/testutil/faulty"
)

func TestOnlyServersCanSayThatAnAllocationIsMissing(t *testing.T) {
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
			mux.HandleFunc("/v1/allocations", func(w http.ResponseWriter, _ *http.Request) { faulty.Answer(w, c.index, c.listed) })
			_, _, err := readAllocation(faulty.Agent(t, mux), "a", &nomad.QueryOptions{})
			if isMissing(err) != c.missing || errors.Is(err, errNoAnswer) == c.missing {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestOnlyServersCanSayThatAJobIsStopped(t *testing.T) {
	for name, c := range map[string]struct {
		written, read int
		want          error
	}{
		"they stopped it":       {written: 7},
		"they have no such job": {read: 7},
		"the agent is stopping": {want: errNoAnswer},
	} {
		t.Run(name, func(t *testing.T) {
			mux := http.NewServeMux()
			mux.HandleFunc("DELETE /v1/job/j", func(w http.ResponseWriter, _ *http.Request) { faulty.Answer(w, c.written, struct{}{}) })
			mux.HandleFunc("GET /v1/job/j/", func(w http.ResponseWriter, _ *http.Request) { faulty.Answer(w, c.read, nil) })
			if err := deregister(t.Context(), faulty.Agent(t, mux), "default", "j", true); !errors.Is(err, c.want) {
				t.Errorf("got %v, want %v", err, c.want)
			}
		})
	}
}
