//go:build e2e && slow

package serve_test

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/creack/pty"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
)

// useTerminal runs the e2b command at a terminal, and types a line into the shell that it opens.
func (s *server) useTerminal(t *testing.T, args ...string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Scale(patience))
	defer cancel()
	cmd := s.clientCommand(ctx, t, node, append([]string{installed(t, "cli/node_modules/.bin/e2b")}, args...)...)
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 111})
	must(t, err)
	defer terminal.Close()
	screen := new(local.Buffer)
	go func() { _, _ = io.Copy(screen, terminal) }() // which fails when the command ends
	await := func(pattern string) {
		eventually(t, func() error {
			if !regexp.MustCompile(pattern).MatchString(screen.String()) {
				return fmt.Errorf("want %q in %q", pattern, screen)
			}
			return nil
		})
	}
	await(`[#$] $`)
	fmt.Fprint(terminal, "stty size\r")
	await("30 111")
	fmt.Fprint(terminal, "exit\r")
	must(t, cmd.Wait())
}

func TestSlowCommandLine(t *testing.T) {
	testbed.Paddock(t)
	s := serveBuilds(t, hubWith(t, image(t), "library/tools"))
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
	s.useTerminal(t, "sandbox", "connect", id)
	e2b("", "sandbox pause "+id, "paused")
	e2b("", "sandbox resume "+id, "resumed")
	snapshot := e2b("", "sandbox snapshot create "+id, `e2b\.[\w.]+`)
	e2b("", "sandbox snapshot list --format json", snapshot)
	e2b("", "sandbox snapshot delete "+snapshot, "(?i)deleted")
	e2b("", "sandbox kill "+id, "killed")
	wantIDs(t, s.list(alice))

	dockerfile := write(t, "Dockerfile", "FROM tools\nRUN echo built >/note\n")
	e2b("", "template create mine --memory-mb 512 --cpu-count 1 --path "+filepath.Dir(dockerfile), "mine")
	e2b("", "template list --format json", `"mine"`)
	id = e2b("", "sandbox create mine --detach", `\b[a-z2-7]{20}\b`)
	e2b("", "sandbox exec "+id+" cat /note", "built")
	e2b("", "sandbox kill "+id, "killed")
	e2b("", "template delete mine --yes", "mine")
	e2b("", "template list --format json", `(?m)^\[\]$`)
}
