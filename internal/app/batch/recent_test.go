package batch

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestTheLatestBatchesAreRemembered(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	var dirs []string
	for range maxRecent + 2 {
		dir := t.TempDir()
		if err := errors.Join(os.WriteFile(filepath.Join(dir, manifestFile), nil, 0o600), Remember(dir), Remember(dir)); err != nil {
			t.Fatal(err)
		}
		dirs = slices.Insert(dirs, 0, dir)
	}
	if err := os.RemoveAll(dirs[0]); err != nil {
		t.Fatal(err)
	}
	if got, want := Recent(), dirs[1:maxRecent]; !slices.Equal(got, want) {
		t.Errorf("the batches are %q, want %q", got, want)
	}
}
