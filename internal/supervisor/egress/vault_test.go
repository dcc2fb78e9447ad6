package egress

import (
	"fmt"
	"testing"
)

func TestVaultAndItsAgentAreForbidden(t *testing.T) {
	t.Setenv("VAULT_ADDR", "https://127.0.0.1:8200")
	t.Setenv("VAULT_AGENT_ADDR", "http://127.0.0.2:8100")
	if got, want := fmt.Sprint(vaultAddresses(t.Context(), "")), "[127.0.0.1:8200 127.0.0.2:8100]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
