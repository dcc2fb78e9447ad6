package plan

import (
	"os"
	"strings"
	"testing"
)

func TestManualListsEveryDenialCode(t *testing.T) {
	page, err := os.ReadFile("../../docs/audit.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, code := range DenialCodes() {
		if !strings.Contains(string(page), "\n| `"+string(code)+"` |") {
			t.Errorf("docs/audit.md has no row for %s", code)
		}
	}
}
