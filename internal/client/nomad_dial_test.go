package client

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/testutil/faulty"
)

// A node that is never dialled cannot make anybody wait, whatever hides it.
func TestNodesAreReachedOnlyThroughTheAgent(t *testing.T) {
	var direct, forwarded atomic.Int32
	refuse := func(count *atomic.Int32) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			count.Add(1)
			http.Error(w, "refused", http.StatusForbidden)
		}
	}
	node := httptest.NewServer(refuse(&direct))
	defer node.Close()
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/node/n", func(w http.ResponseWriter, _ *http.Request) {
		faulty.Answer(w, 1, nomad.Node{ID: "n", Status: nomad.NodeStatusReady, HTTPAddr: strings.TrimPrefix(node.URL, "http://")})
	})
	mux.HandleFunc("/v1/client/", refuse(&forwarded))
	client, alloc := faulty.Agent(t, mux), &nomad.Allocation{ID: "a", NodeID: "n"}
	ask := func() {
		_, _ = DialTask(t.Context(), client, alloc, "task") // all three are refused
		_, _ = client.AllocFS().Cat(alloc, "file", nil)
		_, failed := client.AllocFS().Logs(alloc, false, "task", "stdout", "start", 0, nil, nil)
		<-failed
	}

	ask()
	if direct.Load() != 0 || forwarded.Load() != 3 {
		t.Errorf("the node got %d requests, and the agent %d", direct.Load(), forwarded.Load())
	}

	ours := nomad.ClientConnTimeout
	defer func() { nomad.ClientConnTimeout = ours }()
	nomad.ClientConnTimeout = time.Minute
	ask()
	if direct.Load() != 3 {
		t.Errorf("with time to dial it, the node got %d requests", direct.Load())
	}
}
