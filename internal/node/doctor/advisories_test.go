package doctor

import (
	"strings"
	"testing"
)

func TestReleaseWarnings(t *testing.T) {
	for version, want := range map[string][]string{
		"53.0":   {"GHSA-3r3x-6hgg-2m38"},
		"53.1.0": {"untested"},
		"54.0":   {"untested", "v54.1 fixes it"},
		"55.0":   {"untested"},
		"56.0":   {"untested"},
		"51.2":   {"untested", "v53.1 fixes it"},
		"51.1":   {"untested", "v53.1 fixes it", "CVE-2026-45782"},
		"50.0":   {"untested", "v53.1 fixes it", "CVE-2026-45782", "CVE-2026-27211"},
	} {
		got := releaseWarnings(version)
		if len(got) != len(want) {
			t.Errorf("%s: got %q, want %q", version, got, want)
			continue
		}
		for i := range want {
			if !strings.Contains(got[i], want[i]) {
				t.Errorf("%s: got %q, want %q in it", version, got[i], want[i])
			}
		}
	}
}
