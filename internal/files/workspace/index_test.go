package workspace

import (
	"bytes"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func TestTrackedReadsAnyIndex(t *testing.T) {
	dir, long := t.TempDir(), strings.Repeat("l", 200)
	shell(t, dir, "git init -q; mkdir dir; touch _first dir/a dir/ab "+long+" z; git add .", nil)
	tree, rng := open(t, dir), rand.New(rand.NewPCG(1, 0))
	want := []string{"_first", "dir", "dir/a", "dir/ab", long, "z"}
	for _, change := range []string{"--index-version 2", "--skip-worktree dir/a", "--index-version 4"} {
		shell(t, dir, "git update-index "+change, nil)
		if got, complete := tree.Tracked(); !complete || !slices.Equal(slices.Sorted(maps.Keys(got)), want) {
			t.Errorf("after %s got %v, %t", change, got, complete)
		}

		index := tree.ReadSmall(".git/index")
		must(t, tree.WriteFile(".git/index", bytes.Replace(index, []byte("_first"), []byte("/first"), 1), 0o644))
		if got, complete := tree.Tracked(); complete || len(got) > 0 {
			t.Errorf("an absolute name gave %v, %t", got, complete)
		}
		for range 300 {
			damaged := slices.Clone(index[:1+rng.IntN(len(index))])
			damaged[rng.IntN(len(damaged))] = byte(rng.IntN(256))
			must(t, tree.WriteFile(".git/index", damaged, 0o644))
			tree.Tracked() // must not panic
		}
		must(t, tree.WriteFile(".git/index", index, 0o644))
	}
	shell(t, dir, "git update-index --split-index", nil)
	if _, complete := tree.Tracked(); complete {
		t.Error("a split index was taken for the whole")
	}
}
