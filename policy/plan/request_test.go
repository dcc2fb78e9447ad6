package plan

import (
	"strings"
	"testing"
)

func TestHintsHoldNoPatternForAShell(t *testing.T) {
	wildcard, err := ParseDestination("*.example.com")
	if err != nil {
		t.Fatal(err)
	}
	for hint, want := range map[string]string{
		RequestHint("docs.test"):        " http://paddock.internal/request/docs.test",
		RequestHint("[2001:db8::1]:22"): " 'http://paddock.internal/request/[2001:db8::1]:22'",
		revokedHost(wildcard).Fix:       " --host '*.example.com'`",
	} {
		if !strings.HasSuffix(hint, want) {
			t.Errorf("%q does not end in %q", hint, want)
		}
	}
}
