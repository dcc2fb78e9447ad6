//go:build e2e

package nomad_test

import (
	"errors"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/client"
)

// The fleet doubts a 404 until the servers confirm it, which real ones must do.
func TestAllocationThatNomadHasForgottenHasEnded(t *testing.T) {
	t.Setenv("NOMAD_ADDR", begin(t).Address())
	f, err := client.Nomad()
	must(t, err)
	defer f.Close()
	forgotten := client.Sandbox{ID: "00000000-0000-4000-8000-000000000000", Namespace: "default", Task: "task"}
	if _, err := f.Connect(t.Context(), forgotten); !errors.Is(err, client.ErrEnded) {
		t.Errorf("got %v, want %v", err, client.ErrEnded)
	}
}
