package plan

import (
	"os"
	"strings"
	"testing"
)

func TestManualListsEveryDenialCode(t *testing.T) {
	page, err := os.ReadFile("../../docs/records.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, code := range DenialCodes() {
		if !strings.Contains(string(page), "\n| `"+string(code)+"` |") {
			t.Errorf("docs/records.md has no row for %s", code)
		}
	}
}
