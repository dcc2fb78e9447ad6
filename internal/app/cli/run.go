package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// stopGrace is how long a command has to obey an interrupt.
const stopGrace = 10 * time.Second

func runCommand() *cobra.Command {
	var options detachOptions
	cmd := &cobra.Command{
		Use:   "run [flags] [-- COMMAND [ARG]...]",
		Short: "Run a command in a sandbox, or start one to use by name",
		Long: `Run a command in a sandbox, passing standard input, output and error through.

The exit status is the command's, or 124 for a time limit, 125 for Paddock's own
failure or refusal, 126 and 127 as from a shell, or 128 plus a signal.`,
		Example: "  paddock run --image python:3.13-slim --allow @pypi -- pip download requests",
		RunE: func(cmd *cobra.Command, argv []string) error {
			if options.detaching(cmd.Flags()) {
				return options.start(cmd, argv)
			}
			config, err := options.config(cmd.Context(), cmd.Flags(), argv)
			if err != nil {
				return err
			}
			return run(cmd.Context(), options.host, config, os.Stdout)
		},
	}
	options.declare(cmd.Flags())
	return cmd
}

func run(ctx context.Context, host sandbox.Host, config sandbox.Config, stdout *os.File) error {
	if err := checkIsolation(host, config.Plan.Isolation); err != nil {
		return err
	}
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGTSTP)
	if !signal.Ignored(syscall.SIGHUP) { // as by nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	defer signal.Stop(signals)

	keepWork(host, &config)
	box, pending, err := startInterruptibly(ctx, host, config, stdout, signals)
	if failed, ok := errors.AsType[*sandbox.StartError](err); ok {
		return report(failed.Result)
	} else if err != nil {
		return err
	}
	go forward(ctx, pending, signals, box)
	// Denials are said as they happen: a program may well hide the reply that explains one.
	noticesErr := box.Notices(ctx, say)
	result, err := box.Wait(ctx)
	if err := errors.Join(noticesErr, err, box.Destroy(ctx)); err != nil {
		return err
	}
	sayHandedBack(result, box.RecordDir())
	return report(result)
}

// checkIsolation says, if an isolation cannot run here, which weaker ones can.
func checkIsolation(host sandbox.Host, wanted plan.Isolation) error {
	if err := machine.CheckHost(); err != nil {
		return err
	}
	err := machine.Check(wanted, host.Tools())
	if err == nil {
		return nil
	}
	err = fmt.Errorf("%s isolation cannot run here: %w", wanted, err)
	for _, other := range plan.Isolations() {
		if machine.Check(other, host.Tools()) == nil {
			return fmt.Errorf("%w\nto use the strongest that can, add --isolation %s", err, other)
		}
	}
	return err
}

// startInterruptibly gives up at the first signal, as a program would that had not
// yet set up its handlers. A signal that finds the command running is returned as pending.
func startInterruptibly(ctx context.Context, host sandbox.Host, config sandbox.Config, stdout *os.File, signals <-chan os.Signal) (_ *sandbox.Sandbox, pending os.Signal, _ error) {
	config.ID = sandbox.NewID("run")
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		box  *sandbox.Sandbox
		done = make(chan error, 1)
	)
	go func() {
		var err error
		box, err = start(ctx, host, config, stdout)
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
			_ = box.Destroy(context.WithoutCancel(ctx)) // it ends with us in any case
		}
		return nil, nil, exitStatus(record.ExitSignalBase + sig.(syscall.Signal))
	}
}

// hasStarted reports whether a sandbox promptly says that its command has.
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

func start(ctx context.Context, host sandbox.Host, config sandbox.Config, stdout *os.File) (*sandbox.Sandbox, error) {
	if _, err := host.SweepQuickly(ctx); err != nil {
		say("while removing abandoned sandboxes: " + err.Error())
	}
	var progress pullProgress
	defer progress.clear()
	return node.Node{Host: host}.Start(ctx, config, node.Options{
		Progress: progress.show, Say: progress.say, SetupOutput: os.Stderr,
		BeforeSpawn: func(*sandbox.Config) (sandbox.Stdio, error) {
			progress.clear()
			stdin, err := workloadStdin()
			return sandbox.Stdio{Stdin: stdin, Stdout: stdout, Stderr: os.Stderr}, err
		},
	})
}

// forward passes signals on, after the pending one if there is any. One that asks for an
// end starts the grace period, and a second cuts that short.
func forward(ctx context.Context, pending os.Signal, signals <-chan os.Signal, box *sandbox.Sandbox) {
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

func report(result record.Result) error {
	// A writer whose reader has left ends without a word, as under a shell.
	if result.Message != "" && result.Signal != int(syscall.SIGPIPE) {
		say(result.Message)
	}
	if result.ExitCode == 0 {
		return nil
	}
	return exitStatus(result.ExitCode)
}
