package vault

import (
	"encoding/json"
	"reflect"
	"testing"
)

// Nodes of different releases share these, so no field may be renamed or dropped.
func TestStoredGrants(t *testing.T) {
	const token = `{"value": "a", "issued": "2000-01-01T00:00:00Z", "expires": "2000-01-02T00:00:00Z"}`
	for stored, into := range map[string]any{
		`{"holder": "a", "holder_at": "a", "reusable": true, "tokens": {"a": ` + token + `}, "of": "a"}`: new(grantState),
		`{"version": 1, "spent": "a", "refresh_token": "a", "terms": "a", "token": ` + token + `}`:       new(refresh),
		`{"api_path": "a", "file": "a", "pending": "a"}`:                                                 new(grantStore),
	} {
		var want, got any
		must(t, json.Unmarshal([]byte(stored), &want))
		must(t, json.Unmarshal([]byte(stored), into))
		again, err := json.Marshal(into)
		must(t, err)
		must(t, json.Unmarshal(again, &got))
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s is read as %s", stored, again)
		}
	}
}
