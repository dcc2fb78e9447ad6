package e2b

import (
	"encoding/json"
	"testing"
)

func TestStoredSecretsAreReadWhole(t *testing.T) {
	const stored = `{"api":{"secretID":"sec_1","name":"api","currentVersion":2,"metadata":{"a":"b"},` +
		`"createdAt":"2026-01-02T03:04:05Z","updatedAt":"2026-01-02T03:04:06Z","value":"v"}}`
	secrets, err := parseSecrets(stored)
	if err != nil {
		t.Fatal(err)
	}
	if again, err := json.Marshal(secrets); err != nil || string(again) != stored {
		t.Errorf("they are stored again as %s (%v)", again, err)
	}
}
