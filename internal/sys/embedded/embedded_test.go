package embedded

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

// provide makes each program's content its name, and returns a cache for them.
func provide(t *testing.T, programs ...Program) (cacheDir string) {
	files := fstest.MapFS{}
	for _, p := range programs {
		files["bin/"+string(p)] = &fstest.MapFile{Data: []byte(p)}
	}
	Provide(files)
	t.Cleanup(func() { Provide(nil) })
	return t.TempDir()
}

func install(t *testing.T, cacheDir string) *Build {
	t.Helper()
	b, err := Install(cacheDir)
	if err != nil {
		t.Fatal(err)
	}
	for _, p := range all {
		if content, err := os.ReadFile(b.Path(p)); err != nil || string(content) != string(p) {
			t.Errorf("%s holds %q: %v", p, content, err)
		}
	}
	return b
}

func TestProgramsThatOthersCouldHaveChangedAreRefused(t *testing.T) {
	cacheDir := provide(t, all...)
	b := install(t, cacheDir)
	defer b.Close()
	if err := b.dir.Chmod(0o777); err != nil {
		t.Fatal(err)
	}
	if _, err := Install(cacheDir); err == nil || !strings.Contains(err.Error(), "another user can change") {
		t.Errorf("got %v", err)
	}
}

func TestStartersAtOnceShareOneFile(t *testing.T) {
	cacheDir := provide(t, all...)
	var files [8]os.FileInfo
	var starters sync.WaitGroup
	for i := range files {
		starters.Go(func() {
			b, err := Install(cacheDir)
			if err != nil {
				t.Error(err)
				return
			}
			defer b.Close()
			files[i], _ = os.Stat(b.Path(Supervisor)) // nil is the same as no file
		})
	}
	starters.Wait()
	for i, file := range files {
		if !os.SameFile(file, files[0]) {
			t.Errorf("starter %d has a file of its own", i)
		}
	}
}

func TestABuildIsLockedWhileInUseAndWrittenAgainOnceRemoved(t *testing.T) {
	cacheDir := provide(t, all...)
	b := install(t, cacheDir)
	dir := b.dir.Name()
	if _, err := flock.TryOpen(dir, flock.Exclusive); !errors.Is(err, flock.ErrBusy) {
		t.Errorf("locking a build that is in use gives %v", err)
	}
	b.Close()
	lock, err := flock.TryOpen(dir, flock.Exclusive)
	if err != nil {
		t.Fatal(err)
	}
	flock.Release(lock)

	for _, removed := range []string{filepath.Dir(b.Path(Gateway)), dir, cacheDir} {
		if err := os.RemoveAll(removed); err != nil {
			t.Fatal(err)
		}
		install(t, cacheDir).Close()
	}
}

func TestAnIncompleteBuildSaysHowToMakeOne(t *testing.T) {
	if _, err := Install(provide(t, Agent, Fetcher, Gateway)); !errors.Is(err, errMissing) {
		t.Errorf("the error is %v", err)
	}
}
