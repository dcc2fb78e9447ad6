package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
	"github.com/paddock-sandbox/paddock/policy"
)

func (h linuxHost) runAttached(ctx context.Context, o *runOptions, request policy.Request) error {
	thread.RelaxTimers()
	config, err := attachedConfig(ctx, h.Host, o, request)
	if err != nil {
		return err
	}
	if o.tty {
		config.Terminal = new(terminalSize())
	}
	return runSandbox(ctx, h.Host, config, attachment{stdout: os.Stdout, noInput: o.tty && !o.interactive})
}

// An attachment says how a command is connected to our standard streams.
type attachment struct {
	stdout *os.File
	// noInput is for a terminal at which nothing is typed.
	noInput bool
}

// attachedConfig decides a request, and returns a config that still needs an ID.
func attachedConfig(ctx context.Context, host sandbox.Host, o *runOptions, request policy.Request) (sandbox.Config, error) {
	config := sandbox.Config{Role: sandbox.Task, Lifetime: sandbox.Attached, RecordDir: o.recordDir}
	for _, text := range o.publish {
		port, err := parsePort(text)
		if err != nil {
			return config, err
		}
		config.Ports = append(config.Ports, port)
	}
	p, err := node.Local(host, o.policyPath).DecideHere(ctx, request)
	config.Plan = p
	return config, err
}

// parsePort reads a value of --publish, which unlike forward's must name the outer port.
func parsePort(text string) (sandbox.Port, error) {
	outside, inside, err := parseForward(text)
	if err != nil || outside.Port() == 0 || !strings.Contains(text, ":") {
		return sandbox.Port{}, fmt.Errorf("--publish %s: write PORT:GUEST_PORT or ADDRESS:PORT:GUEST_PORT, such as 8080:80", text)
	}
	return sandbox.Port{Label: text, Host: outside, Guest: inside}, nil
}

func runSandbox(ctx context.Context, host sandbox.Host, config sandbox.Config, streams attachment) error {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGTSTP)
	if !signal.Ignored(syscall.SIGHUP) { // as by nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	defer signal.Stop(signals)

	onlyForSnapshot := setDefaultRecord(host, &config)
	if onlyForSnapshot {
		defer removeIfNoWork(config.RecordDir)
	}
	box, pending, err := startInterruptibly(ctx, host, config, streams, signals)
	if failed, ok := errors.AsType[*sandbox.StartError](err); ok {
		return exitWith(failed.Result)
	}
	if err != nil {
		return err
	}
	go forwardSignals(ctx, pending, signals, box)
	restore := func() {}
	if config.Terminal != nil {
		restore, err = followTerminal(ctx, box, !streams.noInput)
		if err != nil {
			return errors.Join(err, box.Destroy(ctx))
		}
	}
	// Denials are said as they happen: a program may well hide the reply that explains one.
	noticesErr := box.Notices(ctx, say)
	restore()
	result, err := box.Wait(ctx)
	destroyErr := box.Destroy(ctx)
	if err := errors.Join(noticesErr, err, destroyErr); err != nil {
		return err
	}
	if config.RecordDir != "" {
		summarizeWork(result, box.RecordDir())
	}
	return exitWith(result)
}

// followTerminal keeps the command's terminal at the size of ours. With raw, ours passes on
// every key until the command ends, so that Ctrl-C can still interrupt a verifier.
func followTerminal(ctx context.Context, box *sandbox.Sandbox, raw bool) (restore func(), err error) {
	restore = func() {}
	if raw {
		restore, err = makeRaw()
		if err != nil {
			return nil, err
		}
	}
	// Errors here mean that the sandbox has ended, which Wait reports.
	go func() {
		_ = box.AwaitOutcome(ctx)
		restore()
	}()
	sizes := terminalSizes(ctx)
	go func() {
		for size := terminalSize(); ; size = <-sizes { // it may have changed during the start
			if size != (process.Size{}) && box.Resize(ctx, size) != nil {
				return
			}
		}
	}()
	return restore, nil
}

// startInterruptibly gives up at the first signal, as a program would that had not
// yet set up its handlers. A signal that finds the command running is returned as pending.
func startInterruptibly(ctx context.Context, host sandbox.Host, config sandbox.Config, streams attachment, signals <-chan os.Signal) (_ *sandbox.Sandbox, pending os.Signal, _ error) {
	config.ID = sandbox.NewID("run")
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		box  *sandbox.Sandbox
		done = make(chan error, 1)
	)
	go func() {
		var err error
		box, err = startAttached(ctx, host, config, streams)
		done <- err
	}()

	select {
	case err := <-done:
		return box, nil, err
	case sig := <-signals:
		if hasStarted(ctx, host, config.ID) || len(done) > 0 {
			err := <-done
			return box, sig, err
		}
		cancel()
		if <-done == nil {
			_ = box.Destroy(context.WithoutCancel(ctx)) // an attached sandbox ends when we exit in any case
		}
		return nil, nil, exitStatus(record.ExitSignalBase + sig.(syscall.Signal))
	}
}

// hasStarted reports whether a sandbox says, within a few seconds, that its command has started.
func hasStarted(ctx context.Context, host sandbox.Host, id string) bool {
	box, err := host.Open(id)
	if err != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	var description control.Description
	err = box.Connect(func(supervisor *wire.Client) (err error) {
		description, err = control.Describe.Call(ctx, supervisor, wire.None{})
		return err
	})
	return err == nil && !description.StartedAt.IsZero()
}

func startAttached(ctx context.Context, host sandbox.Host, config sandbox.Config, streams attachment) (*sandbox.Sandbox, error) {
	if _, err := host.SweepQuickly(ctx); err != nil {
		say("while removing abandoned sandboxes: " + err.Error())
	}
	var progress pullProgress
	defer progress.clear()
	return node.Node{Host: host}.Start(ctx, config, node.Options{
		Progress: progress.show, Say: progress.say, SetupOutput: os.Stderr,
		BeforeSpawn: func(*sandbox.Config) (sandbox.Stdio, error) {
			progress.clear()
			stdin, err := streams.stdin()
			return sandbox.Stdio{Stdin: stdin, Stdout: streams.stdout, Stderr: os.Stderr}, err
		},
	})
}

// forwardSignals passes signals on, after the pending one if there is any. The first
// that asks the command to end starts the grace period, and a second kills it.
func forwardSignals(ctx context.Context, pending os.Signal, signals <-chan os.Signal, box *sandbox.Sandbox) {
	if pending == nil {
		pending = <-signals
	}
	for stopping := false; ; pending = <-signals {
		// Errors here mean that the sandbox has ended, which Wait reports.
		switch sig := pending.(syscall.Signal); {
		case sig == syscall.SIGTSTP:
			say("a sandbox cannot be suspended; interrupt it to stop it")
		case sig == syscall.SIGUSR1 || sig == syscall.SIGUSR2:
			go func() { _ = box.Signal(ctx, sig) }()
		case stopping:
			_ = box.Signal(ctx, syscall.SIGKILL)
		default:
			stopping = true
			go func() { _ = box.Stop(ctx, sig, stopGrace) }()
		}
	}
}

// pullProgress shows a pull on standard error: as a line that changes on a terminal, and
// otherwise as a line now and then, if the pull is slow.
type pullProgress struct {
	statusLine
	lastLine time.Duration // into the pull
}

func (p *pullProgress) show(progress image.Progress) {
	const lineEvery = 5 * time.Second
	width, onTerminal := p.width()
	switch {
	case progress.Stage == image.Offline, progress.Stage == image.Notice:
		p.say(progress.String())
	case onTerminal:
		p.draw("paddock: "+printable.String(progress.String()), width)
	case progress.Elapsed-p.lastLine >= lineEvery:
		p.lastLine = progress.Elapsed
		say(progress.String())
	}
}

// stdin returns our standard input, for a supervisor to read. A terminal is
// relayed through a pipe: job control does not reach the supervisor's session, so a
// run in the background would hand the workload what is typed at the shell.
func (a attachment) stdin() (*os.File, error) {
	if a.noInput {
		// The end of input would be typed as Ctrl-D. This pipe has none, as its writer is never closed.
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return nil, os.NewSyscallError("pipe2", err)
		}
		return os.NewFile(uintptr(ends[0]), "no input"), nil
	}
	if !term.IsTerminal(unix.Stdin) {
		return os.Stdin, nil
	}
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	go func() {
		defer w.Close()
		for buf := make([]byte, 4096); ; {
			for inBackground() {
				time.Sleep(100 * time.Millisecond) // a read from the background would stop this process
			}
			n, readErr := os.Stdin.Read(buf)
			if _, err := w.Write(buf[:n]); err != nil || readErr != nil {
				return
			}
		}
	}()
	return r, nil
}

func inBackground() bool {
	foreground, err := unix.IoctlGetInt(unix.Stdin, unix.TIOCGPGRP)
	return err == nil && foreground != unix.Getpgrp()
}

// setDefaultRecord keeps the record of a run whose patch, artifacts or verdict would otherwise
// be lost. Whether a snapshot has a workspace is known only once it runs, so the caller is told
// if the record is there for that reason alone.
func setDefaultRecord(host sandbox.Host, config *sandbox.Config) (onlyForSnapshot bool) {
	p := config.Plan
	hasWork := p.Workspace != nil || p.Artifacts != nil || p.Verifier != nil || p.Storage.KeptDisk != ""
	if config.RecordDir != "" || config.SaveAs != nil || !hasWork && p.Storage.Snapshot == "" {
		return false
	}
	config.RecordDir = filepath.Join(host.UnattendedRecordsDir(), "run", time.Now().UTC().Format("20060102T150405.000000000Z"))
	return !hasWork
}

// removeIfNoWork removes a record that has neither a workspace nor an omission.
func removeIfNoWork(dir string) {
	if r, err := record.ReadResult(dir); err == nil && r.Workspace == nil && r.Omitted == nil {
		_ = os.RemoveAll(dir) // it expires otherwise
	}
}
