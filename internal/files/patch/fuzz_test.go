package patch

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// FuzzHostilePatch shows that the files which a record lists are all that git would change.
func FuzzHostilePatch(f *testing.F) {
	f.Add(written(f, "dir/a b", version(Regular, "a\nb\n"), version(Executable, "a\nc")) + written(f, "é\n", Version{}, version(Link, "..")))
	f.Add(written(f, ".gitx/hook", Version{}, version(Executable, "\x00binary")) + written(f, "gone", version(Regular, "diff --git\n"), Version{}))
	f.Fuzz(func(t *testing.T, text string) {
		var listed int
		err := NewReader(strings.NewReader(text)).Each(func(h Header) error {
			listed++
			if !filepath.IsLocal(h.Path) || filepath.Clean(h.Path) != h.Path || slices.Contains(strings.Split(strings.ToLower(h.Path), "/"), ".git") {
				t.Errorf("it may change %q", h.Path)
			}
			return nil
		})
		if changes := strings.Count("\n"+text, "\ndiff "); err == nil && changes != listed {
			t.Errorf("%d of %d changes are listed", listed, changes)
		}
	})
}
