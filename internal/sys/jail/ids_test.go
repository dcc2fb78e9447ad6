package jail

import (
	"testing"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

func TestLeasedIDsDoNotOverlap(t *testing.T) {
	testenv.NeedRoot(t)
	var leases [2]*IDs
	for i := range leases {
		ids, err := LeaseIDs()
		if err != nil {
			t.Fatal(err)
		}
		defer ids.Close()
		leases[i] = ids
		if ids.Gateway < ids.Machine+UserNamespaceSize {
			t.Errorf("the gateway's ID is among the workload's: %+v", ids)
		}
	}
	if a, b := leases[0], leases[1]; a.Gateway >= b.Machine && b.Gateway >= a.Machine {
		t.Errorf("%+v and %+v overlap", a, b)
	}
}
