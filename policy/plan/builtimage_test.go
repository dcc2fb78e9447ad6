package plan

import (
	"strings"
	"testing"
)

func TestEachBuiltImageHasASnapshotOfItsOwn(t *testing.T) {
	for _, ref := range []string{"a", "a:b", "a/b", "a.b", "a_b", "a__b", "a/b:c...d", "a:B..c", "a/b/c:_"} {
		name, err := ImageSnapshot(ref)
		if got := BuiltImage(name); err != nil || got != BuiltScheme+ref {
			t.Errorf("%s is stored as %q (%v), which is read as %s", ref, name, err, got)
		}
	}
	for _, ref := range []string{"", "built:", "A", "a..b", "../a", "a:.b", "a@sha256:0", "oci:/a", strings.Repeat("a", 128)} {
		if name, err := ImageSnapshot(ref); err == nil {
			t.Errorf("%q is stored as %q", ref, name)
		}
	}
}
