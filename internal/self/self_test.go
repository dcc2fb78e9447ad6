package self

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// dirVariable tells a copy of this test's program that it is one, and where.
const dirVariable = "PADDOCK_TEST_SELF"

func TestTheProgramOutlivesItsFile(t *testing.T) {
	program, err := os.ReadFile(running)
	must(t, err)
	dir := os.Getenv(dirVariable)
	if dir == "" {
		dir = t.TempDir()
		must(t, os.WriteFile(filepath.Join(dir, "program"), program, 0o755))
		cmd := exec.Command(filepath.Join(dir, "program"), "-test.v", "-test.run", t.Name())
		cmd.Env = append(os.Environ(), dirVariable+"="+dir)
		if out, err := cmd.CombinedOutput(); err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name())) {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}

	path, cache := filepath.Join(dir, "program"), filepath.Join(dir, "cache")
	check := func(when string, copied bool) {
		if out, err := Command("-test.list", t.Name()).Output(); err != nil || !bytes.Contains(out, []byte(t.Name())) {
			t.Errorf("%s, the command prints %q: %v", when, out, err)
		}
		file, err := File(cache)
		must(t, err)
		content, err := os.ReadFile(file)
		must(t, err)
		if !bytes.Equal(content, program) || (filepath.Dir(filepath.Dir(file)) == cache) != copied {
			t.Errorf("%s, the file is %s, with %d bytes of %d", when, file, len(content), len(program))
		}
	}
	check("as installed", false)
	must(t, os.WriteFile(path+".new", []byte("#!/bin/sh\necho another release\n"), 0o755))
	must(t, os.Rename(path+".new", path))
	check("once replaced", true)
	must(t, os.Remove(path))
	check("once removed", true)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
