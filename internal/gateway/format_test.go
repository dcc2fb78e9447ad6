package gateway

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/internal/testutil/fuzztest"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The key in the fixture was made for it, and nothing trusts it.
func TestStateOfVersion1Opens(t *testing.T) {
	stored, err := os.ReadFile("testdata/state-1.json")
	if err != nil {
		t.Fatal(err)
	}
	open := func(state string) (*authority, []plan.Host, error) {
		return loadState(t.Context(), fuzztest.Peer(t, "1{}\n4"+state+"4", string(proto.OpLoadState)))
	}
	ca, hosts, err := open(string(stored))
	if err != nil || !slices.Equal(hosts, []plan.Host{"first.test", "second.test"}) || !ca.key.PublicKey.Equal(ca.cert.PublicKey) {
		t.Errorf("got %q, %v", hosts, err)
	}
	if _, _, err := open(strings.Replace(string(stored), `"version":1`, `"version":99`, 1)); !errors.Is(err, versioned.ErrNewer) {
		t.Errorf("a later one gives %v", err)
	}
}
