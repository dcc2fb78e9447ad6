package record

import (
	"fmt"
	"maps"
	"strings"
	"testing"
)

func TestMetaLabelsAreShortPlainAndPrefixed(t *testing.T) {
	got := MetaLabels(map[string]string{
		"team": "red", "TEAM": "red", "Cost-Centre": "R&D 7", "nomad.job": "forged", "paddock_labels": "=",
		"empty": "", "prompt": strings.Repeat("x", maxMetaText+1), "lines": "a\nb", "escape": "\x1b[2J",
		"api_token": "hunter2hunter2", "repo": "https://me:hunter2@git.test/app",
	})
	want := map[string]string{"meta.team": "red", "meta.cost_centre": "R&D 7", "meta.nomad.job": "forged"}
	if !maps.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if value := Label(got, "nomad.job"); value != "" {
		t.Errorf("meta passes for the node's label, with %q", value)
	}
	many := map[string]string{}
	for i := range 2 * maxMetaLabels {
		many[fmt.Sprint(i)] = "x"
	}
	if n := len(MetaLabels(many)); n != maxMetaLabels {
		t.Errorf("got %d labels, want %d", n, maxMetaLabels)
	}
}
