package policy

import (
	"strings"
	"testing"
)

func TestAdmissionBlockRefusesWhatItDoesNotKnow(t *testing.T) {
	_, err := Parse("policy.hcl", []byte(`
		profile "p" {
		  namespaces = ["*"]
		  admission {
		    blocks  = ["Template", "volume"]
		    drivers = ["raw_exec", "a b"]
		  }
		}`))
	if err == nil || strings.Count(err.Error(), "policy.hcl:") != 2 ||
		!strings.Contains(err.Error(), `"volume" is not a block`) || !strings.Contains(err.Error(), `"a b" is not a driver`) {
		t.Errorf("got %v", err)
	}
}
