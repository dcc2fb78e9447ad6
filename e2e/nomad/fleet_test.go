//go:build e2e

package nomad_test

import (
	"errors"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// The fleet doubts a 404 until the servers confirm it, which real ones must do.
func TestAllocationThatNomadHasForgottenHasEnded(t *testing.T) {
	t.Setenv("NOMAD_ADDR", begin(t).Address())
	f, err := client.Nomad(client.Placement{})
	must(t, err)
	defer f.Close()
	forgotten := client.Info{ID: "00000000-0000-4000-8000-000000000000", Namespace: "default", Task: "task"}
	if _, err := f.Sandbox(forgotten).Connect(t.Context()); !errors.Is(err, wire.Ended) {
		t.Errorf("got %v, want %v", err, client.ErrEnded)
	}
}
