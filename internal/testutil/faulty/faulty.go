// Package faulty lets tests hold a Nomad agent in a state that a real one is in only for a moment.
package faulty

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
)

// Agent serves handler for the rest of the test, and returns a client of it.
func Agent(t *testing.T, handler http.Handler) *nomad.Client {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	client, err := nomad.NewClient(&nomad.Config{Address: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	return client
}

// Answer replies as a server would, or at index zero as an agent that is shutting down.
func Answer(w http.ResponseWriter, index int, result any) {
	w.Header().Set("X-Nomad-Index", strconv.Itoa(index))
	w.Header().Set("X-Nomad-LastContact", "0")
	w.Header().Set("X-Nomad-KnownLeader", strconv.FormatBool(index > 0))
	_ = json.NewEncoder(w).Encode(result)
}
