package policysource

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/policy"
)

const (
	first  = `profile "a" { namespaces = ["a"] }`
	second = `profile "a" { namespaces = ["b"] }` // of the same size
	broken = `profile "a" {`
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, text string) {
	t.Helper()
	must(t, os.WriteFile(path, []byte(text), 0o600))
}

// want checks for the policy with that text, or none, and for an error with that phrase, or none.
func want(t *testing.T, s *Source, text, phrase string) {
	t.Helper()
	got, err := s.Current()
	if (err != nil) != (phrase != "") || err != nil && !strings.Contains(err.Error(), phrase) {
		t.Fatalf("the error is %v, want %q", err, phrase)
	}
	p, err := policy.Parse("", []byte(text))
	must(t, err)
	if (got == nil) != (text == "") || got != nil && got.Hash() != p.Hash() {
		t.Fatalf("the policy is %+v, want %q", got, text)
	}
}

func TestEditsTakeEffectAndBrokenOnesDoNot(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s, file := New(dir), filepath.Join(dir, "a.hcl")
	want(t, s, "", "no *.hcl file")
	write(t, file, first)
	want(t, s, first, "")

	info, err := os.Stat(file)
	must(t, err)
	write(t, file, second)
	must(t, os.Chtimes(file, time.Time{}, info.ModTime())) // as `cp -p` might
	want(t, s, second, "")

	write(t, dir+"/b.hcl", broken)
	want(t, s, second, "b.hcl:1")
	want(t, s, second, "b.hcl:1")
	must(t, os.RemoveAll(dir))
	want(t, s, second, "no such file")
	must(t, os.Mkdir(dir, 0o700))
	write(t, file, first)
	want(t, s, first, "")
}

func TestSwappingALinkReplacesTheWholeDirectory(t *testing.T) {
	t.Parallel()
	root, old, next := t.TempDir(), t.TempDir(), t.TempDir()
	write(t, old+"/a.hcl", first)
	write(t, next+"/a.hcl", second)
	must(t, os.Symlink(old, root+"/policy.d"))
	s := New(root + "/policy.d")
	want(t, s, first, "")
	must(t, os.Symlink(next, root+"/new"))
	must(t, os.Rename(root+"/new", root+"/policy.d"))
	want(t, s, second, "")
}

func TestFilesAreReadOnlyOnceTheyAreQuietAndThenNotAgain(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "a.hcl")
	write(t, file, first)
	s := New(file)
	before, err := s.Current()
	must(t, err)
	if wait := untilQuiet(stamps(file)); wait > 0 {
		t.Errorf("the file was read %s too soon", wait)
	}
	if after, _ := s.Current(); after != before {
		t.Error("an unchanged file was parsed again")
	}
}

func TestLastGoodPolicySurvivesARestart(t *testing.T) {
	t.Parallel()
	file, backup := filepath.Join(t.TempDir(), "a.hcl"), filepath.Join(t.TempDir(), "new", "backup")
	for _, text := range []string{first, second} {
		write(t, file, text)
		want(t, NewDurable(file, backup), text, "")
	}
	write(t, file, broken)
	want(t, NewDurable(file, backup), second, "a.hcl:1")
	want(t, NewDurable(file+".other", backup), "", "no such file")
	write(t, backup, "{")
	want(t, NewDurable(file, backup), "", "a.hcl:1")
}

func TestGraceEndsAndNeitherARestartNorAnotherTypoRenewsIt(t *testing.T) {
	t.Parallel()
	file, backup := filepath.Join(t.TempDir(), "a.hcl"), filepath.Join(t.TempDir(), "backup")
	s := NewDurable(file, backup)
	write(t, file, first)
	want(t, s, first, "")
	write(t, file, broken)
	want(t, s, first, "a.hcl:1")
	restarted := NewDurable(file, backup)
	want(t, restarted, first, "a.hcl:1")
	if !restarted.brokenSince.Equal(s.brokenSince) {
		t.Errorf("the grace began at %s, and after a restart at %s", s.brokenSince, restarted.brokenSince)
	}

	s.brokenSince = s.brokenSince.Add(-Grace)
	s.save()
	write(t, file, "\n"+broken)
	for _, s := range []*Source{s, NewDurable(file, backup)} {
		want(t, s, "", "a.hcl:2")
		if s.LastGood() == nil {
			t.Error("running sandboxes have no policy")
		}
	}

	write(t, file, second)
	want(t, s, second, "")
	write(t, file, broken)
	want(t, NewDurable(file, backup), second, "a.hcl:1")
}

func TestAFileThatASaveHasEmptiedIsNotThePolicy(t *testing.T) {
	t.Parallel()
	dir, backup := t.TempDir(), filepath.Join(t.TempDir(), "backup")
	s := NewDurable(dir, backup)
	write(t, dir+"/a.hcl", first)
	write(t, dir+"/always-empty.hcl", "")
	want(t, s, first, "")
	write(t, dir+"/a.hcl", "")
	want(t, s, first, "a.hcl has been emptied")
	want(t, NewDurable(dir, backup), first, "a.hcl has been emptied")
	write(t, dir+"/a.hcl", "# nothing")
	want(t, s, "# nothing", "")
}
