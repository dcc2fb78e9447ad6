//go:build e2e && slow

package release_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// A clone is the directory of a new checkout.
type clone string

func newClone(t *testing.T) clone {
	checkout, err := filepath.Abs("../..")
	must(t, err)
	c := clone(sh(t, `dir=$(mktemp -d /var/tmp/paddock-XXXXXX); chown "${SUDO_USER:-root}" "$dir"; printf %s "$dir"`))
	t.Cleanup(func() { must(t, os.RemoveAll(string(c))) })
	// The kernel is copied because there is no network from which `make` could fetch it.
	c.sh(t, `git clone -q "file://$1" .; mkdir .tools; cp -r "$1/.tools/kernel" .tools/`, checkout)
	return c
}

// sh runs a script in the clone as whoever ran the tests, since there is no network, and it is their Go that has the modules.
func (c clone) sh(t *testing.T, script string, args ...string) string {
	t.Helper()
	argv := append([]string{"env", "PATH=" + os.Getenv("PATH"), "sh", "-ec", script, "sh"}, args...)
	if user := os.Getenv("SUDO_USER"); user != "" {
		argv = append([]string{"runuser", "-u", user, "--"}, argv...)
	}
	cmd := exec.CommandContext(t.Context(), argv[0], argv[1:]...)
	cmd.Dir = string(c)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, output)
	}
	return string(output)
}

// dist builds a release for this machine, and returns its directory.
func (c clone) dist(t *testing.T, version string) string {
	c.sh(t, `make dist ARCHES=amd64 VERSION="$1"; mv dist "dist-$1"`, version)
	return filepath.Join(string(c), "dist-"+version)
}
