// Package testenv lets a test say what it needs from the machine. Where that is
// missing the test is skipped, unless CI or PADDOCK_TEST_STRICT is set: there
// everything should exist, and the test fails.
package testenv

import (
	"os"
	"os/exec"
	"testing"
)

// Need ends the test unless ok. What names the missing thing.
func Need(t testing.TB, ok bool, what string) {
	t.Helper()
	switch {
	case ok:
	case os.Getenv("CI") != "" || os.Getenv("PADDOCK_TEST_STRICT") != "":
		t.Fatalf("needs %s", what)
	default:
		t.Skipf("needs %s", what)
	}
}

// NeedRoot ends the test unless it runs as root.
func NeedRoot(t testing.TB) {
	t.Helper()
	Need(t, os.Geteuid() == 0, "root")
}

// NeedProgram returns the path of a program on PATH, or ends the test.
func NeedProgram(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	Need(t, err == nil, name+" on PATH; `make setup` installs it")
	return path
}
