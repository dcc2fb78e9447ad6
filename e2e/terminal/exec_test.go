//go:build e2e

package terminal_test

import (
	"crypto/rand"
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
)

func randomBytes(n int) string {
	data := make([]byte, n)
	_, _ = rand.Read(data)
	return string(data)
}

func (b box) testExec(t *testing.T) {
	r := b.Do(t, "exec", b.name, "--", "sh", "-c", "echo out; echo err >&2; exit 3").Want(3)
	equal(t, r.Stdout+"|"+r.Stderr, "out\n|err\n")
	b.Do(t, "exec -u agent -w /tmp -e A=b", b.name, "sh", "-c", "echo $(id -un) $PWD $A").Want(0, "agent /tmp b\n")
	b.Do(t, "exec", b.name, "absent").Want(127, "absent")
	b.Do(t, "exec", b.name, "/etc/passwd").Want(126, "/etc/passwd")
	b.Do(t, "exec -t", b.name, "tty").Want(0, "/dev/pts/")

	feed := func(input, command string, args ...string) string {
		cmd := target.Command(t, b.Argv(command, args...)...)
		cmd.Stdin = strings.NewReader(input)
		return target.Run(t, cmd).Want(0).Stdout
	}
	data := randomBytes(1 << 20)
	equal(t, feed(data, "exec -i", b.name, "cat"), data)
	equal(t, feed("unread", "exec", b.name, "cat"), "")
	equal(t, feed("echo $((6*7))", "exec", b.name), "42\n")
}

func (b box) testSignals(t *testing.T) {
	signal := func(sig syscall.Signal, script string) int {
		var output local.Buffer
		cmd := target.Command(t, b.Argv("exec", b.name, "sh", "-c", script)...)
		cmd.Stdout = &output
		must(t, cmd.Start())
		awaitText(t, &output, "ready")
		must(t, cmd.Process.Signal(sig))
		_ = cmd.Wait()
		return cmd.ProcessState.ExitCode()
	}
	equal(t, signal(syscall.SIGINT, "trap 'exit 9' INT; echo ready; while :; do sleep 0.1; done"), 9)
	signal(syscall.SIGKILL, "echo $$ >/tmp/orphan; echo ready; exec sleep 1000")
	b.awaitShell(t, "! kill -0 $(cat /tmp/orphan)")
}

func (b box) testTerminal(t *testing.T) {
	terminal, tty, err := pty.Open()
	must(t, err)
	defer terminal.Close()
	defer tty.Close()
	must(t, pty.Setsize(terminal, &pty.Winsize{Rows: 31, Cols: 101}))
	modes := func() unix.Termios {
		m, err := unix.IoctlGetTermios(int(tty.Fd()), unix.TCGETS)
		must(t, err)
		return *m
	}
	before := modes()

	cmd := target.Command(t, b.Argv("exec -it", b.name, "sh")...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.Env = tty, tty, tty, append(cmd.Environ(), "TERM=vt220")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	must(t, cmd.Start())
	var screen local.Buffer
	go func() { _, _ = io.Copy(&screen, terminal) }()
	// What is awaited never appears in what is typed, which is echoed.
	press := func(keys, await string) {
		t.Helper()
		_, err := terminal.WriteString(keys)
		must(t, err)
		awaitText(t, &screen, await)
	}

	press("", "# ")
	press("echo $TERM $(stty size)\r", "vt220 31 101")
	must(t, pty.Setsize(terminal, &pty.Winsize{Rows: 40, Cols: 120}))
	press("until stty size | grep ^40; do sleep 0.1; done\r", "40 120")
	press("sh -c 'echo $((1000+1)); exec sleep 1000'\r", "1001")
	press("\x03", "^C")
	press("echo status=$?\r", "status=130")
	press("exit 5\r", "")
	_ = cmd.Wait()
	equal(t, cmd.ProcessState.ExitCode(), 5)
	equal(t, modes(), before)
}
