package main

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// runnerName is the name under which this program runs a job beside systemd.
const runnerName = "lab-runner"

// startSystemd does an initramfs's job for the system on the disk, and becomes its init.
// It first starts a runner, which inherits the job and the port.
func startSystemd(j job, port *os.File) error {
	const view = "/mnt/host"
	err := mountAll(
		mount{"/dev/vda", "/new", j.Filesystem, 0, filesystems[j.Filesystem].mountOptions},
		mount{shareTag, "/new" + view, "virtiofs", unix.MS_RDONLY, ""},
		mount{"/dev", "/new/dev", "", unix.MS_MOVE, ""},
		mount{"/sys", "/new/sys", "", unix.MS_MOVE, ""},
		mount{"proc", "/new/proc", "proc", 0, ""},
	)
	if err != nil {
		return err
	}
	if err := enterRoot("/new"); err != nil {
		return err
	}
	if err := revealAll(view, j.Keep); err != nil {
		return err
	}
	if err := unix.Unmount(view, unix.MNT_DETACH); err != nil {
		return fmt.Errorf("hide the rest of the host: %w", err)
	}

	var encoded bytes.Buffer
	if err := gob.NewEncoder(&encoded).Encode(j); err != nil {
		return err
	}
	const jobFile = "/lab-job"
	if err := os.WriteFile(jobFile, encoded.Bytes(), 0o600); err != nil {
		return err
	}
	runner := &exec.Cmd{Path: "/proc/self/exe", Args: []string{runnerName, jobFile}, Stderr: os.Stderr, ExtraFiles: []*os.File{port}}
	if err := runner.Start(); err != nil {
		return fmt.Errorf("start the runner: %w", err)
	}
	return fmt.Errorf("start /sbin/init: %w", syscall.Exec("/sbin/init", []string{"/sbin/init"}, nil))
}

// runUnderSystemd is the life of the runner. It returns only with an error.
func runUnderSystemd() error {
	const portFD = 3
	syscall.CloseOnExec(portFD)
	encoded, err := os.ReadFile(os.Args[1])
	if err != nil {
		return err
	}
	var j job
	if err := gob.NewDecoder(bytes.NewReader(encoded)).Decode(&j); err != nil {
		return fmt.Errorf("read the job: %w", err)
	}
	// The host gives up on a machine that takes too long.
	for !hasBooted() {
		time.Sleep(time.Second)
	}
	return runJob(j, os.NewFile(portFD, "port"))
}

// hasBooted reports whether systemd has started all that it can.
func hasBooted() bool {
	out, _ := exec.Command("/usr/bin/systemctl", "is-system-running", "--wait").Output() // its status repeats its output
	state := strings.TrimSpace(string(out))
	return state == "running" || state == "degraded"
}
