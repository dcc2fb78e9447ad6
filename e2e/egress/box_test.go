//go:build e2e

package egress_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A box is a `paddock run` of a shell, to which a test gives one script at a time.
type box struct {
	cmd    *exec.Cmd
	stdin  io.WriteCloser
	stdout *bufio.Scanner
	record string
	stderr string // a file
	// stop ends the shell, and returns Paddock's exit status.
	stop func() int
}

// paddockRun returns the command for a sandbox, whose host trusts the testbed's
// authority as it would a public one. Unlike --upstream-ca, that adds nothing to
// the image's roots.
func paddockRun(t *testing.T, isolation plan.Isolation, image string, args ...string) *exec.Cmd {
	cmd := exec.Command(testbed.Paddock(t), append([]string{
		"run", "--state-dir", stateDir(), "--isolation", string(isolation), "--image", image,
		"--timeout", testbed.Scale(15 * time.Minute).String(),
	}, args...)...)
	cmd.Env = append(os.Environ(), "SSL_CERT_FILE="+testbed.CAFile, secretVariable+"="+secret)
	return cmd
}

// start returns once the sandbox's shell answers.
func start(t *testing.T, isolation plan.Isolation, image string, flags ...string) *box {
	t.Helper()
	dir := t.TempDir()
	b := &box{record: filepath.Join(dir, "record"), stderr: filepath.Join(dir, "stderr")}
	b.cmd = paddockRun(t, isolation, image, append(flags, "--record", b.record, "--", "sh")...)
	stderr, err := os.Create(b.stderr)
	must(t, err)
	defer stderr.Close()
	b.cmd.Stderr = stderr
	b.stdin, err = b.cmd.StdinPipe()
	must(t, err)
	stdout, err := b.cmd.StdoutPipe()
	must(t, err)
	b.stdout = bufio.NewScanner(stdout)
	must(t, b.cmd.Start())

	b.stop = sync.OnceValue(func() int {
		_ = b.stdin.Close()
		_ = b.cmd.Wait() // the status says as much
		return b.cmd.ProcessState.ExitCode()
	})
	t.Cleanup(func() { b.stop() })
	b.ok(t, "true")
	return b
}

const endOfScript = "end of script: "

// run returns the output and status of a script, which ends at its first failure.
func (b *box) run(t *testing.T, script string) (output string, status int) {
	t.Helper()
	quoted := "'" + strings.ReplaceAll(script, "'", `'\''`) + "'"
	_, _ = fmt.Fprintf(b.stdin, "sh -ec %s </dev/null 2>&1; echo %s$?\n", quoted, endOfScript) // a failure shows below
	for b.stdout.Scan() {
		text, code, ended := strings.Cut(b.stdout.Text(), endOfScript)
		if output += text + "\n"; ended {
			status, err := strconv.Atoi(code)
			must(t, err)
			return strings.TrimSpace(output), status
		}
	}
	t.Fatalf("the sandbox ended during:\n%s\n%s\n%s", script, output, read(t, b.stderr))
	return "", 0
}

// ok runs a script that must succeed and print the phrases.
func (b *box) ok(t *testing.T, script string, phrases ...string) string {
	t.Helper()
	output, status := b.run(t, script)
	if status != 0 {
		t.Fatalf("status %d from:\n%s\n%s\n%s", status, script, output, read(t, b.stderr))
	}
	wantText(t, output, phrases...)
	return output
}

// fails runs a script that must fail and print the phrases.
func (b *box) fails(t *testing.T, script string, phrases ...string) {
	t.Helper()
	output, status := b.run(t, script)
	if status == 0 {
		t.Errorf("no failure from:\n%s\n%s", script, output)
	}
	wantText(t, output, phrases...)
}

// audit returns the summaries of the network's events so far.
func (b *box) audit(t *testing.T) (lines []string) {
	t.Helper()
	eventually(t, func() error { // the last line may be half written
		lines = nil
		_, err := record.Read(b.record, func(e record.Event) {
			if e.Type == record.TypeNet || e.Type == record.TypeHTTP {
				lines = append(lines, e.Summary())
			}
		})
		return err
	})
	return lines
}

// count returns how many of the network's events have phrase in their summary.
func (b *box) count(t *testing.T, phrase string) int {
	t.Helper()
	return len(slices.DeleteFunc(b.audit(t), func(line string) bool { return !strings.Contains(line, phrase) }))
}

// wantEvents waits for an event with each phrase.
func (b *box) wantEvents(t *testing.T, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		eventually(t, func() error {
			if b.count(t, phrase) == 0 {
				return fmt.Errorf("%q is missing from the audit log:\n%s", phrase, strings.Join(b.audit(t), "\n"))
			}
			return nil
		})
	}
}

// supervisor returns the ID of the sandbox, and that of its supervisor's process.
func (b *box) supervisor(t *testing.T) (id string, pid int) {
	t.Helper()
	all, err := testbed.Processes()
	must(t, err)
	for _, p := range all {
		_, id, found := strings.Cut(p.Command, stateDir()+"/sandboxes/")
		if found && statusField(t, p.PID, "PPid") == b.cmd.Process.Pid {
			return id, p.PID
		}
	}
	t.Fatal("the sandbox has no supervisor")
	return "", 0
}

// cgroup returns the version 2 directory of "gateway" or "machine".
func (b *box) cgroup(t *testing.T, name string) string {
	t.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup2"))
	must(t, err)
	id, _ := b.supervisor(t)
	return filepath.Join(mounts[0].Mountpoint, "paddock", id, name)
}

// members returns the IDs of a cgroup's processes.
func members(t *testing.T, cgroup string) (pids []int) {
	t.Helper()
	for field := range strings.FieldsSeq(read(t, filepath.Join(cgroup, "cgroup.procs"))) {
		pid, err := strconv.Atoi(field)
		must(t, err)
		pids = append(pids, pid)
	}
	return pids
}

// awaitMembers waits until a cgroup holds these processes and no other.
func awaitMembers(t *testing.T, cgroup string, want ...int) {
	t.Helper()
	eventually(t, func() error {
		if got := members(t, cgroup); !slices.Equal(got, want) {
			return fmt.Errorf("%s holds %v, want %v", cgroup, got, want)
		}
		return nil
	})
}

func (b *box) gateway(t *testing.T) int {
	t.Helper()
	pids := members(t, b.cgroup(t, "gateway"))
	if len(pids) != 1 {
		t.Fatalf("the gateway's cgroup holds %v, want one process", pids)
	}
	return pids[0]
}

// statusField returns the first number of a field in /proc/PID/status.
func statusField(t *testing.T, pid int, name string) (value int) {
	t.Helper()
	_, rest, _ := strings.Cut(read(t, fmt.Sprintf("/proc/%d/status", pid)), "\n"+name+":")
	_, err := fmt.Sscan(rest, &value)
	must(t, err)
	return value
}

// freeze stops a process until thaw is called, or the test ends.
func freeze(t *testing.T, pid int) (thaw func()) {
	t.Helper()
	p, err := os.FindProcess(pid)
	must(t, err)
	must(t, p.Signal(syscall.SIGSTOP))
	thaw = func() { _ = p.Signal(syscall.SIGCONT) } // it may have ended since
	t.Cleanup(thaw)
	eventually(t, func() error {
		if !strings.Contains(read(t, fmt.Sprintf("/proc/%d/status", pid)), "T (stopped)") {
			return fmt.Errorf("process %d has not stopped", pid)
		}
		return nil
	})
	return thaw
}
