//go:build e2e

package conformance

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestStreamsStatusAndAudit(t *testing.T) {
	input := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(input)
	const script = `cat; echo complaint >/dev/stderr; /bin/true 'two words' '' "$(printf '\377\033')"; sleep 1d & exit 42`

	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := sh(t, isolation, script, "--user", "agent")
		run.Stdin = bytes.NewReader(input)
		result := run.Expect(record.Exited, 42)

		if run.Out.String() != string(input) {
			t.Errorf("standard output has %d bytes, which are not the %d of the input", len(run.Out.String()), len(input))
		}
		if got := run.Err.String(); got != "complaint\n" {
			t.Errorf("standard error is %q", got)
		}
		if result.Usage.CPU == 0 || result.Usage.PeakMemory == 0 || !strings.HasPrefix(result.ImageDigest, "sha256:") {
			t.Errorf("the result is incomplete: %+v", result)
		}
		t.Log("ran on", result.Machine)

		source := record.Guest
		if isolation == plan.Namespace {
			source = record.Host
		}
		execs := run.Events(record.TypeExec)
		if len(execs) == 0 || !slices.Equal(execs[0].Argv, []string{"sh", "-c", script}) {
			t.Fatalf("the first program is not the command: %+v", execs)
		}
		i := slices.IndexFunc(execs, func(e record.Event) bool { return e.Path == "/bin/true" })
		if i < 0 {
			t.Fatalf("/bin/true is not among %+v", execs)
		}
		if e := execs[i]; !slices.Equal(e.Argv, []string{"/bin/true", "two words", "", "\\xff\x1b"}) ||
			e.Source != source || *e.UID != 1000 || e.PPID != execs[0].PID {
			t.Errorf("/bin/true was recorded as %+v", e)
		}
	})
}

func TestCommandThatCannotStart(t *testing.T) {
	cases := []struct {
		name   string
		args   []string
		status int
		words  []string
	}{
		{"missing", []string{"--", "no-such-program"}, 127, []string{"no-such-program", "not found"}},
		{"not executable", []string{"--", "/etc/passwd"}, 126, []string{"/etc/passwd", "not executable"}},
		{"directory", []string{"--", "/etc"}, 126, []string{"/etc", "is a directory"}},
		{"missing directory", []string{"--work-dir", "/nowhere", "--", "true"}, 125, []string{"/nowhere", "no such file"}},
		{"unknown user", []string{"--user", "nobody-here", "--", "true"}, 125, []string{"nobody-here", "not in the image"}},
	}
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		cases := cases
		if isolation != plan.Namespace {
			cases = cases[:1] // the same agent decides them all, and boots are slow
		}
		for _, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				local.Command(t, isolation, busybox(t), c.args...).Expect(record.StartFailed, c.status, c.words...)
			})
		}
	})
}

func TestSignalsReachTheCommand(t *testing.T) {
	const script = `trap 'echo heard' USR1; trap 'echo leaving; exit 7' TERM; echo ready; while :; do sleep 1d & wait; done`
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := sh(t, isolation, script).Start().Await("ready")
		must(t, run.Process.Signal(syscall.SIGUSR1))
		run.Await("heard")
		must(t, run.Process.Signal(syscall.SIGTERM))
		run.Expect(record.Exited, 7)
		contains(t, run.Out.String(), "leaving")
	})
}

func TestSecondInterruptKills(t *testing.T) {
	isolation := needNamespace(t)
	run := sh(t, isolation, `trap 'echo no' INT; echo ready; while :; do sleep 1d; done`).Start().Await("ready")
	must(t, run.Process.Signal(syscall.SIGINT))
	run.Await("no")
	must(t, run.Process.Signal(syscall.SIGINT))
	run.Expect(record.Killed, 137)
}

func TestCommandEndsWhenItsReaderLeaves(t *testing.T) {
	run := sh(t, needNamespace(t), "trap '' PIPE; while :; do echo y; done")
	reader, writer, err := os.Pipe()
	must(t, err)
	run.Stdout = writer
	run.Start()
	must(t, writer.Close())
	_, err = reader.Read(make([]byte, 1))
	must(t, err)
	must(t, reader.Close())
	run.Expect(record.Killed, 128+int(syscall.SIGPIPE))
}

func TestRunInTheBackgroundLeavesTheTerminalToTheShell(t *testing.T) {
	run := sh(t, needNamespace(t), `echo ready; read line; echo "the workload got $line"`)
	keyboard, terminal, err := pty.Open()
	must(t, err)
	defer keyboard.Close()
	defer terminal.Close()
	// The pause gives a supervisor that would read the terminal time to do so.
	const session = `"$@" & until [ -e typed ]; do sleep 0.1; done; sleep 1; read line; echo "the shell got $line"; fg`
	run.Path, err = exec.LookPath("bash")
	must(t, err)
	run.Args, run.Dir = append([]string{"bash", "-mc", session, "bash"}, run.Args...), t.TempDir()
	run.Stdin, run.Stderr, run.SysProcAttr = terminal, terminal, &syscall.SysProcAttr{Setsid: true, Setctty: true}

	run.Start().Await("ready")
	_, err = io.WriteString(keyboard, "a password\n")
	must(t, err)
	must(t, os.WriteFile(run.Dir+"/typed", nil, 0o600))
	run.Await("the shell got a password")
	_, err = io.WriteString(keyboard, "its input\n")
	must(t, err)
	run.Expect(record.Exited, 0)
	contains(t, run.Out.String(), "the workload got its input")
}
