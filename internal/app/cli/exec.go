package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// execOptions are the flags of `paddock exec`.
type execOptions struct {
	clientOptions
	command          interact.Command
	env              []string
	interactive, tty bool
}

func execCommand() *cobra.Command {
	var o execOptions
	cmd := &cobra.Command{
		Use:   "exec [flags] SANDBOX [COMMAND [ARG]...]",
		Short: "Run a command, or a shell, in a sandbox that is running",
		Long: `Run a command in a sandbox that is running. With no command, run a shell.

The exit status is the command's, or 125 for Paddock's own failure or refusal,
126 and 127 as from a shell, or 128 plus a signal.`,
		Example: "  paddock exec -it dev bash\n  paddock exec --nomad dev pytest -q",
		RunE: func(cmd *cobra.Command, args []string) error {
			return asFromShell(o.run(cmd.Context(), args))
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.BoolVarP(&o.interactive, "interactive", "i", false, "pass standard input on")
	flags.BoolVarP(&o.tty, "tty", "t", false, "give the command a terminal")
	flags.StringArrayVarP(&o.env, "env", "e", nil, "set a variable, as `K=V`, or pass on your own K")
	flags.StringVarP(&o.command.User, "user", "u", "", "run as the image's `USER`[:GROUP], if the task runs as root")
	flags.StringVarP(&o.command.Dir, "work-dir", "w", "", "run in `DIR`")
	o.declare(flags)
	return cmd
}

// asFromShell gives a command that could not start the status that a shell would.
func asFromShell(err error) error {
	switch {
	case errors.Is(err, wire.NoCommand):
		say(err.Error())
		return exitStatus(127)
	case errors.Is(err, wire.CannotRun):
		say(err.Error())
		return exitStatus(126)
	}
	return err
}

func (o *execOptions) parse(args []string) (err error) {
	if len(args) == 0 {
		return errors.New("name a sandbox; `paddock ls` lists them")
	}
	argv := args[1:]
	if len(argv) > 0 && argv[0] == "--" {
		argv = argv[1:]
	} else if len(argv) > 0 && strings.HasPrefix(argv[0], "-") {
		return fmt.Errorf("flags such as %s go before the sandbox's name", argv[0])
	}
	if len(argv) == 0 {
		argv = []string{"sh", "-c", `exec "$(command -v bash || echo sh)"`}
		o.interactive, o.tty = true, o.tty || term.IsTerminal(unix.Stdin)
	}
	o.command.Argv = argv
	o.command.Env, err = parseEnv(o.env)
	return err
}

func (o *execOptions) run(ctx context.Context, args []string) error {
	if err := o.parse(args); err != nil {
		return err
	}
	return o.use(ctx, args[0], func(box *client.Sandbox) error { return o.runIn(ctx, box) })
}

func (o *execOptions) runIn(ctx context.Context, box *client.Sandbox) error {
	guest, err := box.Guest(ctx)
	if err != nil {
		return err
	}
	exit, err := o.attach(ctx, guest)
	if err != nil {
		return explainEnd(ctx, box, err)
	}
	if exit.Signal == int(syscall.SIGKILL) && box.HasEnded(ctx) {
		say(box.Name + " has ended")
	}
	if exit.Code != 0 {
		return exitStatus(exit.Code)
	}
	return nil
}

// attach runs the command with our standard streams, and restores our terminal afterwards.
func (o *execOptions) attach(ctx context.Context, guest interact.Client) (process.Exit, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stdio := process.IO{Stdout: os.Stdout, Stderr: os.Stderr}
	switch {
	case o.interactive:
		stdio.Stdin = stdinUntil(ctx.Done())
	case o.tty: // the end of input would be typed at it as Ctrl-D
		silence, w := io.Pipe()
		defer w.Close()
		stdio.Stdin = silence
	}
	if o.tty {
		o.command.Terminal, stdio.Resize = new(terminalSize()), terminalSizes(ctx)
		passTerm(o.command.Env)
	}

	o.command.KillOnDisconnect, o.command.Stdin = true, true
	running, err := guest.Start(ctx, o.command)
	if err != nil {
		return process.Exit{}, err
	}
	defer running.Close()
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGHUP)
	defer signal.Stop(signals)
	go passSignal(ctx, cancel, signals, func(sig syscall.Signal) error { return guest.Signal(ctx, interact.Selector{PID: running.PID}, sig) })

	if o.tty && o.interactive && term.IsTerminal(unix.Stdin) {
		restore, err := makeRaw()
		if err != nil {
			return process.Exit{}, err
		}
		defer restore()
	}
	exit, err := running.Wait(stdio)
	if errors.Is(err, context.Canceled) {
		return process.Killed(int(syscall.SIGKILL)), nil
	}
	if failed, ok := errors.AsType[*os.PathError](err); ok && errors.Is(failed, syscall.EPIPE) {
		return process.Killed(int(syscall.SIGPIPE)), nil
	}
	return exit, err
}

// explainEnd replaces an error with [client.ErrEnded] if the sandbox has ended.
func explainEnd(ctx context.Context, box *client.Sandbox, err error) error {
	if err != nil && box.HasEnded(ctx) {
		return fmt.Errorf("%s: %w", box.Name, client.ErrEnded)
	}
	return err
}
