//go:build e2e

package interact

import (
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestProcesses(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		b := start(t, isolation, "--env", "TASK=task", "--env", "BOTH=task")
		t.Run("settings", b.testSettings)
		t.Run("outlive their caller", b.testOutliving)
		t.Run("replay", b.testReplay)
		t.Run("input", b.testInput)
		t.Run("terminal", b.testTerminal)
		t.Run("endings", b.testEndings)
		t.Run("pause", b.testPause)
		t.Run("refusals", b.testRefusals)

		// Nothing that the workload can kill keeps the sandbox up.
		b.sh(t, "kill -9 -1; true")
		b.sh(t, "true")
		must(t, b.run.Sandbox().Stop(t.Context(), syscall.SIGTERM, testbed.Scale(time.Minute)))
		b.run.Expect(record.Exited, 0)
		if !slices.ContainsFunc(b.run.Events(record.TypeSession), func(e record.Event) bool {
			return e.Source == record.Host && e.Dir == "/tmp" && strings.Contains(e.Reason, `"agent"`) && strings.Contains(e.Argv[2], "$TASK")
		}) {
			t.Error("the command is not in the audit log")
		}
	})
}

func (b box) testSettings(t *testing.T) {
	c := script(`echo $TASK $BOTH $HOME $USER $(pwd) $(id -u) $(id -G); grep CapEff /proc/self/status`)
	c.Env, c.Dir, c.User = map[string]string{"BOTH": "command"}, "/tmp", "agent"
	equal(t, b.output(t, c), "task command /home/agent agent /tmp 1000 1000\nCapEff:\t0000000000000000\n")
	equal(t, b.sh(t, "pwd; cat"), "/root\n")

	p, err := b.Start(t.Context(), script("echo $$; echo error >&2; exit 3"))
	must(t, err)
	var stdout, stderr local.Buffer
	exit, err := p.Wait(process.IO{Stdout: &stdout, Stderr: &stderr})
	must(t, err)
	equal(t, fmt.Sprint(exit.Code, " ", &stdout, &stderr), fmt.Sprintf("3 %d\n error\n", p.PID))
}

func (b box) testOutliving(t *testing.T) {
	first := b.reconnect(t)
	c := script("echo before; read line; echo got $line; exit 7")
	c.Stdin, c.Tag = true, "reader"
	p, err := first.Start(t.Context(), c)
	must(t, err)
	must(t, first.conn.Close())

	refused(t, errorOf(b.Start(t.Context(), c)), wire.Exists, `tag "reader"`)
	all, err := b.Processes(t.Context())
	must(t, err)
	if last := all[len(all)-1]; last.PID != p.PID || last.Tag != "reader" || last.Exit != nil || !slices.Equal(last.Argv, c.Argv) {
		t.Errorf("the last process is %+v", last)
	}
	reader := interact.Selector{Tag: "reader"}
	must(t, b.Input(t.Context(), reader, []byte("it\n")))
	for range 2 { // and again, once it has ended
		output, exit := b.finish(t, reader)
		equal(t, output, "before\ngot it\n")
		equal(t, exit, process.Exit{Code: 7})
	}

	// What a command leaves in the background can write on after it.
	b.sh(t, `(until [ -e /tmp/go ]; do sleep 0.1; done; seq 30000 && touch /tmp/survived) &`)
	b.await(t, "touch /tmp/go; test -e /tmp/survived")
}

func (b box) testReplay(t *testing.T) {
	const count = 70_000
	var want strings.Builder
	for i := range count {
		want.WriteString(strconv.Itoa(i+1) + "\n")
	}
	seq := fmt.Sprint("seq ", count)
	equal(t, b.sh(t, seq) == want.String(), true)

	which := b.leave(t, script(seq+"; touch /tmp/counted"))
	b.await(t, "test -e /tmp/counted")
	for _, from := range []int64{0, int64(want.Len()) - 7} {
		p, err := b.Attach(t.Context(), which, from)
		must(t, err)
		var got local.Buffer
		must(t, errorOf(p.Wait(process.IO{Stdout: &got})))
		equal(t, got.String() == want.String()[from+p.Missed:], true)
		if size := len(got.String()); from == 0 && (size < interact.MaxReplay || size > 4*interact.MaxReplay) || from > 0 && size != 7 {
			t.Errorf("%d bytes were replayed from %d", size, from)
		}
	}
}

func (b box) testInput(t *testing.T) {
	c := script("wc -c")
	c.Stdin = true
	which := b.leave(t, c)
	must(t, b.Input(t.Context(), which, make([]byte, 300_000)))
	must(t, b.CloseStdin(t.Context(), which))
	output, _ := b.finish(t, which)
	equal(t, output, "300000\n")
	refused(t, b.Input(t.Context(), which, []byte("x")), wire.NotFound, "has ended")

	var echoed local.Buffer
	must(t, errorOf(b.Run(t.Context(), script("cat"), process.IO{Stdin: strings.NewReader("tied"), Stdout: &echoed})))
	equal(t, echoed.String(), "tied")

	deaf := b.leave(t, script("sleep 1d"))
	refused(t, b.Input(t.Context(), deaf, []byte("x")), wire.Invalid, "not asked for")
	refused(t, b.Resize(t.Context(), deaf, process.Size{Rows: 1, Cols: 1}), wire.Invalid, "no terminal")

	// A caller that gives up on a full pipe does not keep the next from closing it.
	c.Argv[2] = "sleep 1d"
	full := b.leave(t, c)
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	equal(t, b.Input(ctx, full, make([]byte, 4<<20)), context.DeadlineExceeded)
	must(t, b.CloseStdin(t.Context(), full))
}

func (b box) testTerminal(t *testing.T) {
	c := script("stty size; touch /tmp/sized; read line; stty size; echo got $line")
	c.Terminal = &process.Size{Rows: 30, Cols: 100}
	which := b.leave(t, c)
	b.await(t, "test -e /tmp/sized")
	must(t, b.Resize(t.Context(), which, process.Size{Rows: 40, Cols: 120}))
	must(t, b.Input(t.Context(), which, []byte("keys\r")))
	output, _ := b.finish(t, which)
	equal(t, output, "30 100\r\nkeys\r\n40 120\r\ngot keys\r\n")
}

func (b box) testEndings(t *testing.T) {
	which := b.leave(t, script("sleep 1001; true"))
	b.await(t, "ps | grep -q 'sleep 100[1]$'")
	must(t, b.Signal(t.Context(), which, syscall.SIGTERM))
	_, exit := b.finish(t, which)
	equal(t, exit, process.Killed(int(syscall.SIGTERM)))
	b.await(t, "! ps | grep -q 'sleep 100[1]'")
	refused(t, b.Signal(t.Context(), which, syscall.SIGTERM), wire.NotFound, "has ended")

	tied, timed := script("sleep 1d"), script("sleep 1d")
	tied.KillOnDisconnect, timed.Timeout = true, 100*time.Millisecond
	for _, c := range []interact.Command{tied, timed} {
		_, exit := b.finish(t, b.leave(t, c))
		equal(t, exit, process.Killed(int(syscall.SIGKILL)))
	}
}

func (b box) testPause(t *testing.T) {
	c := script("echo before; read line; echo $line")
	c.Stdin = true
	which := b.leave(t, c)
	must(t, errorOf(control.Pause.Call(t.Context(), b.conn, control.PauseRequest{})))
	must(t, b.Input(t.Context(), which, []byte("after\n")))
	output, _ := b.finish(t, which)
	equal(t, output, "before\nafter\n")
}

func (b box) testRefusals(t *testing.T) {
	for _, c := range []struct {
		interact.Command
		code  wire.Code
		words string
	}{
		{interact.Command{}, wire.Invalid, "no command"},
		{interact.Command{Argv: []string{"missing"}}, wire.NoCommand, "not found"},
		{interact.Command{Argv: []string{"/etc/passwd"}}, wire.CannotRun, "not executable"},
		{interact.Command{Argv: []string{"true"}, Dir: "/missing"}, wire.Invalid, "/missing"},
		{interact.Command{Argv: []string{"true"}, Dir: "/root", User: "agent"}, wire.Invalid, "permission denied"},
		{interact.Command{Argv: []string{"true"}, User: "nobody"}, wire.UnknownUser, `"nobody" is not in the image`},
		{interact.Command{Argv: []string{"true"}, Env: map[string]string{"A=B": ""}}, wire.Invalid, "variable"},
		{script(strings.Repeat("#", 128<<10)), wire.Invalid, "128 KiB"},
	} {
		refused(t, errorOf(b.Start(t.Context(), c.Command)), c.code, c.words)
	}
	// The keeper is a process, but not one of ours to signal.
	refused(t, b.Signal(t.Context(), interact.Selector{PID: 1}, syscall.SIGKILL), wire.NotFound, "PID 1")
	refused(t, b.Signal(t.Context(), interact.Selector{}, syscall.SIGKILL), wire.Invalid, "PID or its tag")
}

// The limit is the agent's own, and starting so many under emulation takes long.
func TestProcessLimit(t *testing.T) {
	b := startInNamespace(t, "--memory", "128MiB")
	var last interact.Selector
	for range interact.MaxProcesses {
		last = b.leave(t, script("head -c 1000000 /dev/zero; exec sleep 1d #"+strings.Repeat("\x01", 8<<10)))
	}
	refused(t, errorOf(b.Start(t.Context(), script("true"))), wire.Limit, "64 commands")
	all, err := b.Processes(t.Context())
	must(t, err)
	equal(t, len(all), interact.MaxProcesses)

	must(t, b.Signal(t.Context(), last, syscall.SIGKILL))
	b.finish(t, last)
	equal(t, b.sh(t, "echo room"), "room\n")
	refused(t, errorOf(b.Attach(t.Context(), last, 0)), wire.NotFound, "no process")
}

func TestPorts(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		b := start(t, isolation)
		refused(t, errorOf(b.Dial(t.Context(), 8080)), wire.NotListening, "port 8080")
		refused(t, errorOf(b.Dial(t.Context(), 0)), wire.Invalid, "1 to 65535")

		// The first server answers only at the end of its input.
		b.leave(t, script("nc -ll -p 8081 -e wc -c"))
		b.leave(t, script("mkdir /www; seq 300000 >/www/big; httpd -f -p 127.0.0.1:8080 -h /www"))
		b.leave(t, script("httpd -f -p '[::1]:8082' -h /etc"))
		talk := func(port uint16, request string) string {
			var conn *interact.Conn
			eventually(t, func() (err error) {
				conn, err = b.Dial(t.Context(), port)
				return err
			})
			defer conn.Close()
			must(t, errorOf(io.WriteString(conn, request)))
			must(t, conn.CloseWrite())
			answer, err := io.ReadAll(conn)
			must(t, err)
			return string(answer)
		}
		equal(t, talk(8081, strings.Repeat("x", 2<<20)), "2097152\n")
		equal(t, strings.HasSuffix(talk(8080, "GET /big HTTP/1.0\r\n\r\n"), "\n299999\n300000\n"), true)
		equal(t, strings.HasSuffix(talk(8082, "GET /hostname HTTP/1.0\r\n\r\n"), "\r\npaddock\n"), true)

		if conn, err := net.Dial("tcp", "127.0.0.1:8080"); err == nil {
			_ = conn.Close()
			t.Error("the port is open on the node")
		}
		equal(t, len(b.run.Events(record.TypeTripwire)), 0)
	})
}
