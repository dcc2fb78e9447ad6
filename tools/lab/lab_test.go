package main

import (
	"bufio"
	"bytes"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/kernel"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// inLab returns a command that runs script in the lab, and the new directory that is both
// its working directory and lab's temporary one. A test binary is not static, and so
// cannot be the lab itself.
func inLab(t *testing.T, script string) (*exec.Cmd, string) {
	t.Parallel()
	testenv.NeedRoot(t)
	testenv.NeedProgram(t, "qemu-system-x86_64")
	_, err := findVirtiofsd()
	testenv.Need(t, err == nil, "virtiofsd; `make setup` installs it")
	_, err = kernel.Find("")
	testenv.Need(t, err == nil, "a guest kernel; `make setup` fetches one")
	lab, _ := filepath.Abs("../../bin/lab")
	_, err = os.Stat(lab)
	testenv.Need(t, err == nil, "bin/lab; `make test` builds it")

	cmd := exec.CommandContext(t.Context(), lab, "bash", "-euc", script)
	cmd.Dir = t.TempDir()
	cmd.Env = append(os.Environ(), "TMPDIR="+cmd.Dir, "PADDOCK_TEST_WORD=passed", "PRIVATE_WORD=leaked")
	return cmd, cmd.Dir
}

func TestLabIsAHost(t *testing.T) {
	cmd, dir := inLab(t, `
		test -c /dev/kvm
		stat -f -c %T /sys/fs/cgroup
		echo $PADDOCK_TEST_WORD ${PRIVATE_WORD:-withheld}
		cat file; echo changed > file; cat file

		fallocate -l 4M /var/lib/disk
		losetup -f --direct-io=on /var/lib/disk
		ip link add type veth
		mount --bind file /etc/hosts
		unshare --user true
		unshare --mount sh -ec 'mount --rbind / /mnt; pivot_root /mnt /mnt/mnt'

		# Root can mount the share for writing, and still cannot write.
		mount -t virtiofs host /mnt && mount -o remount,rw /mnt
		cat "/mnt$PWD/file"
		echo changed > "/mnt$PWD/file" || true

		sleep 1000 & # holds the output open
		head -c 1M /dev/zero
		exit 3`)
	file := filepath.Join(dir, "file")
	if err := os.WriteFile(file, []byte("original\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()

	const want = "cgroup2fs\npassed withheld\noriginal\nchanged\noriginal\n"
	if text := strings.TrimRight(string(out), "\x00"); text != want || len(out) != len(want)+1<<20 || cmd.ProcessState.ExitCode() != 3 {
		t.Fatalf("got %q in %d bytes and %v, want %q, 1 MiB more and status 3; stderr:\n%s", text, len(out), err, want, &stderr)
	}
	if got, _ := os.ReadFile(file); string(got) != "original\n" || !strings.Contains(stderr.String(), "Read-only file system") {
		t.Errorf("the host's file holds %q; stderr:\n%s", got, &stderr)
	}
}

func TestInterruptLeavesNothing(t *testing.T) {
	cmd, dir := inLab(t, "echo up; sleep 1000")
	stdout, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	if line, err := bufio.NewReader(stdout).ReadString('\n'); line != "up\n" {
		t.Fatalf("got %q, %v", line, err)
	}
	if n := len(processesIn(dir)); n < 2 {
		t.Fatalf("%d processes run in %s, want at least lab and QEMU", n, dir)
	}
	if err := cmd.Process.Signal(syscall.SIGINT); err != nil {
		t.Fatal(err)
	}
	_, _ = io.Copy(io.Discard, stdout)
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != statusInterrupted {
		t.Errorf("got %v, want status %d", err, statusInterrupted)
	}
	if files, _ := os.ReadDir(dir); len(files) > 0 || len(processesIn(dir)) > 0 {
		t.Errorf("left files %v and processes %v", files, processesIn(dir))
	}
}

// processesIn lists the processes that have inherited dir as their TMPDIR.
func processesIn(dir string) []string {
	var found []string
	paths, _ := filepath.Glob("/proc/[0-9]*/environ")
	for _, path := range paths {
		if env, _ := os.ReadFile(path); bytes.Contains(env, []byte("TMPDIR="+dir+"\x00")) {
			found = append(found, filepath.Dir(path))
		}
	}
	return found
}
