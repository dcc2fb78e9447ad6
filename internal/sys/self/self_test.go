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
	identity, err := Identity()
	must(t, err)
	dir := os.Getenv(dirVariable)
	if dir == "" {
		dir = t.TempDir()
		program, err := os.ReadFile(running)
		must(t, err)
		must(t, os.WriteFile(filepath.Join(dir, "program"), program, 0o755))
		cmd := exec.Command(filepath.Join(dir, "program"), "-test.v", "-test.run", t.Name())
		cmd.Env = append(os.Environ(), dirVariable+"="+dir)
		if out, err := cmd.CombinedOutput(); err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name())) {
			t.Fatalf("%v\n%s", err, out)
		} else if bytes.Contains(out, []byte(identity)) || !bytes.Contains(out, []byte("identity ")) {
			t.Fatalf("this program is %s, and another file says:\n%s", identity, out)
		}
		return
	}

	t.Log("identity", identity)
	path := filepath.Join(dir, "program")
	check := func(when string) {
		if _, err := Identity(); err != nil {
			t.Errorf("%s: %v", when, err)
		}
	}
	check("as installed")
	must(t, os.WriteFile(path+".new", []byte("#!/bin/sh\necho another release\n"), 0o755))
	must(t, os.Rename(path+".new", path))
	check("once replaced")
	must(t, os.Remove(path))
	check("once removed")
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
