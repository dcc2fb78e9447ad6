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
	"github.com/spf13/pflag"

	"github.com/paddock-sandbox/paddock/internal/app/mcp"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// mcpOptions are the flags of `paddock mcp`.
type mcpOptions struct {
	startOptions
	listen   listenOptions
	maxCalls int
	idle     time.Duration
}

func mcpCommand() *cobra.Command {
	var o mcpOptions
	cmd := &cobra.Command{
		Use:   "mcp [flags] [-- COMMAND [ARG]...]",
		Short: "Give an MCP client a sandbox to work in",
		Long: `Serve the Model Context Protocol on standard input and output, or with --listen over
streamable HTTP at /mcp. Each session gets a sandbox that the flags describe, and that
ends with the session. A COMMAND, such as a server to test, runs in it from the start.`,
		Example: "  paddock mcp --image python:3.13-slim --allow @pypi --workspace . --max-calls 200",
		RunE:    func(cmd *cobra.Command, argv []string) error { return o.run(cmd.Context(), cmd.Flags(), argv) },
	}
	flags := cmd.Flags()
	flags.IntVar(&o.maxCalls, "max-calls", 0, "refuse a session's tool calls after the first `N`")
	o.listen.declare(flags, "")
	flags.DurationVar(&o.idle, "idle-timeout", 30*time.Minute, "end an HTTP session that makes no request for `DURATION`")
	o.declare(flags)
	return cmd
}

func (o *mcpOptions) check(flags *pflag.FlagSet) error {
	if flags.Changed("max-calls") && o.maxCalls <= 0 || o.idle <= 0 {
		return errors.New("--max-calls and --idle-timeout must be more than zero")
	}
	for _, name := range []string{"api-key-file", "tls-cert", "tls-key", "idle-timeout"} {
		if flags.Changed(name) && o.listen.addr == "" {
			return fmt.Errorf("--%s is for HTTP: add --listen", name)
		}
	}
	return nil
}

func (o *mcpOptions) run(ctx context.Context, flags *pflag.FlagSet, argv []string) error {
	if err := o.check(flags); err != nil {
		return err
	}
	c, request, err := o.open(flags, argv)
	if err != nil {
		return err
	}
	defer c.Close()
	config := mcp.Config{
		Client: c, Request: request, MaxCalls: o.maxCalls,
		Started: func(box *client.Sandbox) { say(box.Name + " has started") },
		Ended: func(box *client.Sandbox, err error) {
			if err != nil {
				say(fmt.Sprintf("stop %s: %v", box.Name, err))
			} else {
				sayEnded(ctx, box)
			}
		},
	}
	if !o.nomad {
		config.Decide = o.decide
	}
	server := mcp.New(config)
	defer server.Close()
	// A client that exits closes our standard error. Survive that, to stop its sandboxes.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // children would inherit signal.Ignore

	if o.listen.addr != "" {
		keys, err := o.listen.keys()
		if err != nil {
			return err
		}
		return o.listen.serve(ctx, server.Handler(keys, o.idle))
	}
	if config.Decide != nil { // a mistake shows better here than in a client's list of tools
		if _, err := config.Decide(ctx, config.Request); err != nil {
			return err
		}
	}
	serving, stop := untilInterrupted(ctx)
	defer stop()
	return server.ServeStdio(serving)
}

func (o *mcpOptions) decide(ctx context.Context, request policy.Request) (plan.Plan, error) {
	host, err := o.host.open()
	if err != nil {
		return plan.Plan{}, err
	}
	return host.decide(ctx, o.policyPath, request)
}
