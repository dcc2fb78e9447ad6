package mcp

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
)

// shellScript runs its first argument. Models write for bash, which small images lack. One
// pipe for both outputs keeps them in order.
const shellScript = `exec "$(command -v bash || echo sh)" -c "$1" 2>&1`

type commandArgs struct {
	Command    string            `json:"command"              jsonschema:"the shell command"`
	Dir        string            `json:"dir,omitempty"        jsonschema:"the directory to run in, if not the working directory"`
	Env        map[string]string `json:"env,omitempty"        jsonschema:"more environment variables"`
	Background bool              `json:"background,omitempty" jsonschema:"return a pid for wait_for at once, and leave the command running"`
	timed
}

func (c call) runCommand(ctx context.Context, args commandArgs) (*mcp.CallToolResult, error) {
	command := interact.Command{Argv: []string{"sh", "-c", shellScript, "sh", args.Command}, Dir: args.Dir, Env: args.Env}
	if args.Background {
		started, err := c.guest.Start(ctx, command)
		if err != nil {
			return nil, err
		}
		_ = started.Close() // it goes on
		return success(fmt.Sprintf("Started with pid %d. wait_for gives its output, and `kill -TERM -%[1]d` ends it.", started.PID)), nil
	}

	ctx, cancel := args.limit(ctx, 0)
	defer cancel()
	var output clipBuffer
	exit, err := c.guest.Run(ctx, command, process.IO{Stdout: &output, Stderr: &output})
	switch {
	case errors.Is(err, errTimeout):
		return failure(annotate(output.take(), "killed after %s: raise timeout_seconds, or use background", args.timeout())), nil
	case err != nil:
		return nil, err
	}
	return reply(annotate(output.take(), "%s", describeExit(exit)), exit.Code != 0), nil
}

func describeExit(exit process.Exit) string {
	status := fmt.Sprintf("exit status %d", exit.Code)
	if exit.Code == process.Killed(int(syscall.SIGKILL)).Code {
		status += ": killed, as happens at the sandbox's memory limit"
	}
	return status
}
