package workspacecache

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func source(origin, content string, writes *atomic.Int32) Source {
	return Source{
		Origin: origin,
		Digest: func() (string, error) { return content, nil },
		Write: func(layer, _ *os.File) (string, error) {
			writes.Add(1)
			_, err := layer.WriteString(content)
			return content, err
		},
	}
}

func TestOneLayerIsMadeForEachOriginAndContent(t *testing.T) {
	cache := New(filepath.Join(t.TempDir(), "cache"))
	var writes atomic.Int32
	for round, want := range [][2]string{{"mine", "aa"}, {"mine", "bb"}, {"yours", "bb"}} {
		var starts sync.WaitGroup
		for range 4 {
			starts.Go(func() {
				layer, err := cache.Get(t.Context(), source(want[0], want[1], &writes))
				if err != nil {
					t.Error(err)
					return
				}
				defer layer.Close()
				if got, err := os.ReadFile(layer.Path); err != nil || string(got) != want[1] {
					t.Errorf("the layer for %q has %q: %v", want, got, err)
				}
			})
		}
		starts.Wait()
		if got := int(writes.Load()); got != round+1 {
			t.Fatalf("after %q, %d layers have been written, want %d", want, got, round+1)
		}
	}
}

func TestLayerIsNamedByWhatWasWritten(t *testing.T) {
	cache := New(t.TempDir())
	var writes atomic.Int32
	get := func(s Source) string {
		layer, err := cache.Get(t.Context(), s)
		must(t, err)
		defer layer.Close()
		content, err := os.ReadFile(layer.Path)
		must(t, err)
		return string(content)
	}
	get(source("mine", "aa", &writes))
	editedMeanwhile := source("mine", "cc", &writes)
	editedMeanwhile.Digest = func() (string, error) { return "bb", nil }
	get(editedMeanwhile)
	if got := get(source("mine", "bb", &writes)); got != "bb" {
		t.Errorf("the layer has %q, want bb", got)
	}

	failing, failure := source("mine", "dd", &writes), errors.New("no room")
	failing.Write = func(*os.File, *os.File) (string, error) { return "dd", failure }
	if _, err := cache.Get(t.Context(), failing); !errors.Is(err, failure) || len(cache.list("")) != 3 {
		t.Errorf("a failed write gave %v, and left %d layers of 3", err, len(cache.list("")))
	}
}

func TestPrune(t *testing.T) {
	cache := New(t.TempDir())
	add := func(origin, content string, unused time.Duration, size int64) Layer {
		s := source(origin, content, new(atomic.Int32))
		s.Write = func(layer, _ *os.File) (string, error) { return content, layer.Truncate(size) }
		layer, err := cache.Get(t.Context(), s)
		must(t, err)
		must(t, os.Chtimes(layer.Path, time.Time{}, time.Now().Add(-unused)))
		return layer
	}
	starting := add("starting", "aa", 2*MaxUnused, 1)
	defer starting.Close()
	layers := map[string]Layer{
		"latest": add("edited", "bb", time.Minute, 1), "earlier": add("edited", "aa", 2*time.Minute, 1),
		"old": add("old", "aa", 2*MaxUnused, 1), "running": add("running", "aa", 2*MaxUnused, 1),
		"large": add("large", "aa", 3*time.Minute, MaxSize/2), "too large": add("too large", "aa", 4*time.Minute, MaxSize/2),
	}
	for _, layer := range layers {
		layer.Close()
	}
	layers["starting"] = starting
	_, err := cache.Prune(100*MaxUnused, func() ([]string, error) { return []string{layers["running"].Path}, nil })
	must(t, err)
	for name, layer := range layers {
		_, err := os.Stat(layer.Path)
		if want := slices.Contains([]string{"latest", "running", "starting", "large"}, name); want != (err == nil) {
			t.Errorf("the layer %q: kept is %t, want %t", name, err == nil, want)
		}
	}
}
