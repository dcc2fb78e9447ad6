//go:build e2e

package audit

import (
	"fmt"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const build = `set -e
git init -q --template= origin && cd origin
echo 'int add(int a, int b) { return a + b; }' >add.c
echo 'int add(int, int); int main(void) { return add(2, 2) != 4; }' >test.c
git add . && git -c user.name=A -c user.email=a@example.test commit -qm first
git worktree add -q ../checkout && cd ../checkout
gcc -c add.c & gcc -c test.c; wait
gcc -o test add.o test.o
./test >test.log
rm add.o test.o
`

// traceBuild prints lines like "pid.7:call". A file for each process keeps them whole.
const traceBuild = `strace -ff -o pid --seccomp-bpf --successful-only --decode-fds=path --string-limit=4096 \
	-e 'trace=/^(execve|open|creat|rename|unlink|rmdir|mkdir)' sh /build.sh && grep '' pid.*`

// toolchain is the host's git, C compiler and strace.
var toolchain = local.Image(func() (v1.Image, error) {
	programs := []string{"git", "gcc", "as", "ld", "strace", "/usr/include/stdc-predef.h"}
	for _, part := range []string{
		"cc1", "collect2", "liblto_plugin.so", "Scrt1.o", "crti.o", "crtn.o", "crtbeginS.o", "crtendS.o",
		"libgcc.a", "libgcc_s.so", "libgcc_s.so.1", "libc.so", "libc.so.6", "libc_nonshared.a",
	} {
		found, err := exec.Command("gcc", "-print-file-name="+part).Output()
		if err != nil {
			return nil, err
		}
		programs = append(programs, filepath.Clean(strings.TrimSpace(string(found))))
	}
	return busyboxWith(programs, testimage.File{Name: "build.sh", Body: build})
})

// TestAgreesWithStrace has both watch the very same processes, so that even their
// numbers and their temporary files must agree.
func TestAgreesWithStrace(t *testing.T) {
	for _, program := range []string{"git", "gcc", "strace"} {
		_, err := exec.LookPath(program)
		testenv.Need(t, err == nil, program)
	}
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := local.Command(t, isolation, toolchain(t), "--work-dir", "/tmp", "--", "sh", "-c", traceBuild)
		run.Expect(record.Exited, 0)

		traced, pids := readTrace(run.Out.String())
		var audited []string
		for _, e := range allEvents(t, run) {
			if fact := factOf(e); fact != "" && pids[e.PID] {
				audited = append(audited, fmt.Sprint(e.PID, " ", fact))
			}
		}
		slices.Sort(traced)
		slices.Sort(audited)
		same(t, "the audit, and then strace", audited, traced)
		contains(t, strings.Join(traced, "\n"), "/cc1 ", `exec ./test ["./test"]`, "write /tmp/checkout/add.o", "write /tmp/origin/.git/index.lock", "rename ")
		if lost := run.Events(record.TypeLost); len(lost) > 0 {
			t.Errorf("events were lost: %+v", lost)
		}
		t.Logf("compared %d facts about %d processes", len(traced), len(pids))
	})
}

var (
	tracedExec   = regexp.MustCompile(`^execve\("(.*?)", (\[.*\]), 0x`)
	tracedExit   = regexp.MustCompile(`^\+\+\+ exited with (\d+)`)
	tracedWrite  = regexp.MustCompile(`^(?:creat\(|open.*O_(?:WRONLY|RDWR|CREAT|TRUNC)).* = \d+<(.*?)>`)
	tracedChange = regexp.MustCompile(`^(rename|unlink|rmdir|mkdir)\w*\(.*"(.*)"`)
)

// readTrace returns facts, and the processes that they are about. It takes only the
// last part of a name that strace does not make absolute.
func readTrace(trace string) (facts []string, pids map[uint32]bool) {
	pids = map[uint32]bool{}
	for line := range strings.Lines(trace) {
		number, call, _ := strings.Cut(strings.TrimPrefix(line, "pid."), ":")
		pid, _ := strconv.ParseUint(number, 10, 32)
		var fact string
		if m := tracedExec.FindStringSubmatch(call); m != nil {
			fact = "exec " + m[1] + " " + strings.ReplaceAll(m[2], `", "`, `" "`)
		} else if m := tracedExit.FindStringSubmatch(call); m != nil {
			fact = "exit " + m[1]
		} else if m := tracedWrite.FindStringSubmatch(call); m != nil {
			fact = "write " + m[1]
		} else if m := tracedChange.FindStringSubmatch(call); m != nil {
			fact = strings.NewReplacer("unlink", "remove", "rmdir", "remove").Replace(m[1]) + " " + path.Base(m[2])
		} else {
			continue
		}
		facts, pids[uint32(pid)] = append(facts, number+" "+fact), true
	}
	return facts, pids
}

func factOf(e record.Event) string {
	switch {
	case e.Type == record.TypeExec:
		return fmt.Sprintf("exec %s %q", e.Path, e.Argv)
	case e.Type == record.TypeExit && e.ExitCode != nil:
		return fmt.Sprint("exit ", *e.ExitCode)
	case e.Result != record.OK:
		return ""
	case e.Op == record.OpCreate || e.Op == record.OpWrite:
		return "write " + e.Path
	case e.Op == record.OpRename:
		return "rename " + path.Base(e.Target)
	case e.Op == record.OpRemove || e.Op == record.OpMkdir:
		return fmt.Sprint(e.Op, " ", path.Base(e.Path))
	}
	return ""
}
