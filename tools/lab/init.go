package main

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

// serve is the life of init. It returns only with an error.
func serve() error {
	if err := startKernel(); err != nil {
		return err
	}
	port, err := openPort()
	if err != nil {
		return err
	}
	var j job
	if err := gob.NewDecoder(port).Decode(&j); err != nil {
		return fmt.Errorf("read the job: %w", err)
	}
	if j.Systemd {
		return startSystemd(j, port)
	}
	if err := startSystem(j); err != nil {
		return err
	}
	return runJob(j, port)
}

// runJob reports to the host over port. It returns only when the host has gone.
func runJob(j job, port *os.File) error {
	host := &reporter{enc: gob.NewEncoder(port)}
	host.send(report{})
	status, err := execute(j, host)
	if err != nil {
		host.send(report{Stderr: fmt.Appendln(nil, "lab:", err)})
		status = statusNotStarted
	}
	host.send(report{Done: true, Status: status})
	_, err = port.Read(make([]byte, 1)) // until the host ends the machine
	return fmt.Errorf("the host has gone: %w", err)
}

// openPort opens the only virtio-serial port, which appears a moment after its driver.
func openPort() (*os.File, error) {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if ports, _ := filepath.Glob("/dev/vport*"); len(ports) > 0 {
			return os.OpenFile(ports[0], os.O_RDWR, 0)
		}
	}
	return nil, errors.New("no virtio-serial port appeared")
}

// execute runs j, then ends every other process so that the output reaches its end.
func execute(j job, host *reporter) (int, error) {
	for _, v := range j.Env {
		name, value, _ := strings.Cut(v, "=")
		if err := os.Setenv(name, value); err != nil {
			return 0, err
		}
	}
	cmd := exec.Command(j.Args[0], j.Args[1:]...)
	cmd.Dir = j.Dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Stdout = &stream{host: host}
	cmd.Stderr = &stream{host: host, stderr: true}
	if j.Merge {
		cmd.Stderr = cmd.Stdout
	}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	status, err := reapUntil(cmd.Process.Pid)
	_ = syscall.Kill(-1, syscall.SIGKILL) // all in the emulated machine but init; there may be none
	_ = cmd.Wait()                        // for the output alone, as the process is reaped
	return status, err
}

// reapUntil collects orphans, as an init must, until pid ends. It returns a shell's status.
func reapUntil(pid int) (int, error) {
	for {
		var status syscall.WaitStatus
		switch reaped, err := syscall.Wait4(-1, &status, 0, nil); {
		case err != nil && !errors.Is(err, syscall.EINTR):
			return 0, os.NewSyscallError("wait4", err)
		case reaped != pid:
		case status.Signaled():
			return statusSignalled + int(status.Signal()), nil
		default:
			return status.ExitStatus(), nil
		}
	}
}

type reporter struct {
	mu  sync.Mutex
	enc *gob.Encoder
}

// send has no way to report a failure: the host is the only listener.
func (r *reporter) send(msg report) {
	r.mu.Lock()
	defer r.mu.Unlock()
	_ = r.enc.Encode(msg)
}

// stream is the command's standard output or error.
type stream struct {
	host   *reporter
	stderr bool
}

func (s *stream) Write(p []byte) (int, error) {
	if s.stderr {
		s.host.send(report{Stderr: p})
	} else {
		s.host.send(report{Stdout: p})
	}
	return len(p), nil
}
