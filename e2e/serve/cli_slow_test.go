//go:build e2e && slow

package serve_test

import (
	"regexp"
	"strings"
	"testing"
)

func TestSlowCommandLine(t *testing.T) {
	s := serve(t)
	s.Env = []string{"HOME=" + t.TempDir(), "NO_COLOR=1"}
	e2b := func(input, line, want string) string {
		t.Helper()
		output := s.runClient(t, node, input, append([]string{installed(t, "cli/node_modules/.bin/e2b")}, strings.Fields(line)...)...)
		found := regexp.MustCompile(want).FindString(output)
		if found == "" {
			t.Fatalf("e2b %s: want %q in\n%s", line, want, output)
		}
		return found
	}

	id := e2b("", "sandbox create base --detach", `\b[a-z2-7]{20}\b`)
	e2b("", "sandbox list --format json", id)
	e2b("", "sandbox info "+id, "running")
	e2b("piped", "sandbox exec "+id+" tee /tmp/note", "piped")
	e2b("", "sandbox metrics "+id, "Memory")
	e2b("", "sandbox logs "+id, "tee /tmp/note")
	e2b("", "sandbox pause "+id, "paused")
	e2b("", "sandbox resume "+id, "resumed")
	snapshot := e2b("", "sandbox snapshot create "+id, `e2b\.[\w.]+`)
	e2b("", "sandbox snapshot list --format json", snapshot)
	e2b("", "sandbox snapshot delete "+snapshot, "(?i)deleted")
	e2b("", "sandbox kill "+id, "killed")
	wantIDs(t, s.list(alice))
}
