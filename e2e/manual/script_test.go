//go:build e2e

package manual_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/paddock-sandbox/paddock/e2e/internal/manual"
	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// TestExamples runs the scripts in testdata. They have these commands besides testscript's:
//
//	[!] run BLOCK       runs it, and looks for the output that it shows
//	start BLOCK         runs it in the background, until the script ends
//	shows BLOCK         looks for its lines in the last command's output
//	save BLOCK FILE     writes it to a file
//	await SHELL         repeats a shell command until it succeeds
//	capture NAME        sets a variable to the last command's output
//
// A BLOCK is a page's name, a quoted phrase that only that block of the page has, and
// any pairs of old and new text: what a reader would fill in, or do by hand.
func TestExamples(t *testing.T) {
	for _, program := range []string{"nomad", "vault", "curl", "git", "jq", "openssl", "ssh-keygen", "systemd-analyze"} {
		testenv.NeedProgram(t, program)
	}
	clients := inCheckout(t, ".tools/clients/python/bin")
	testenv.NeedProgram(t, clients+"/python")
	variables, r := world(t), reader{pages(t)}
	paddock, jobs := testbed.Paddock(t), inCheckout(t, "jobs")

	t.Run("jobs", judgeJobs)
	testscript.Run(t, testscript.Params{
		Dir:      "testdata",
		Deadline: time.Now().Add(testbed.Scale(10 * time.Minute)),
		Setup: func(env *testscript.Env) error {
			// A script's directory looks enough like a checkout.
			bin := filepath.Join(env.WorkDir, "bin")
			env.Vars = append(env.Vars, variables...)
			env.Setenv("HOME", env.WorkDir)
			env.Setenv("PATH", strings.Join([]string{bin, clients, os.Getenv("PATH")}, ":"))
			return errors.Join(os.MkdirAll(bin, 0o755), os.Symlink(paddock, bin+"/paddock"), os.Symlink(jobs, env.WorkDir+"/jobs"))
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"run": r.run, "start": r.start, "shows": r.shows, "save": r.save, "await": await, "capture": capture,
		},
	})
}

// A reader follows the manual.
type reader struct{ manual.Manual }

func (r reader) block(ts *testscript.TestScript, args []string) manual.Block {
	b, err := r.Find(args[0], args[1])
	ts.Check(err)
	b, err = b.Edit(args[2:]...)
	ts.Check(err)
	return b
}

func (r reader) run(ts *testscript.TestScript, fails bool, args []string) {
	argv := r.block(ts, args).Argv()
	if err := ts.Exec(argv[0], argv[1:]...); (err != nil) != fails {
		ts.Fatalf("the example ended with: %v", err)
	}
	r.shows(ts, false, args)
}

func (r reader) shows(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(r.block(ts, args).Shows(ts.ReadFile("stdout") + ts.ReadFile("stderr")))
}

func (r reader) save(ts *testscript.TestScript, _ bool, args []string) {
	last := len(args) - 1
	ts.Check(os.WriteFile(ts.MkAbs(args[last]), []byte(r.block(ts, args[:last]).Text), 0o644))
}

func (r reader) start(ts *testscript.TestScript, _ bool, args []string) {
	b := r.block(ts, args)
	ts.Check(ts.Exec("env", "-0"))
	ctx, interrupt := context.WithCancel(context.Background())
	cmd := exec.CommandContext(ctx, b.Argv()[0], b.Argv()[1:]...)
	cmd.Dir, cmd.Env = ts.MkAbs("."), strings.Split(strings.TrimSuffix(ts.ReadFile("stdout"), "\x00"), "\x00")
	var output strings.Builder
	cmd.Stdout, cmd.Stderr = &output, &output
	// It ends as at a terminal, by a signal to its whole group.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) }
	cmd.WaitDelay = testbed.Scale(target.Patience)
	ts.Defer(interrupt)
	ts.Check(cmd.Start())
	ts.Defer(func() {
		interrupt()
		_ = cmd.Wait() // the script has judged it by what it did
		ts.Logf("%s wrote:\n%s", b, &output)
	})
}

func await(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(testbed.Await(context.Background(), target.Patience, func() error {
		if err := ts.Exec("bash", "-euo", "pipefail", "-c", args[0]); err != nil {
			time.Sleep(200 * time.Millisecond) // each try starts large programs
			return fmt.Errorf("%s: %w", args[0], err)
		}
		return nil
	}))
}

func capture(ts *testscript.TestScript, _ bool, args []string) {
	ts.Setenv(args[0], strings.TrimSpace(ts.ReadFile("stdout")))
}
