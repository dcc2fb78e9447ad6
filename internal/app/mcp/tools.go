package mcp

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	commandTool = "run_command"
	pythonTool  = "run_python"

	defaultTimeout = time.Minute
	maxTimeout     = time.Hour
)

func addTools(s *mcp.Server) {
	bounded := fmt.Sprintf(" Of more than %d KiB of output, only the start and the end are returned.", maxOutput>>10)
	readOnly := &mcp.ToolAnnotations{ReadOnlyHint: true, OpenWorldHint: new(false)}
	changes := &mcp.ToolAnnotations{OpenWorldHint: new(false)}

	add(s, call.runCommand, commandTool, nil, "Run a shell command in the sandbox, with bash if there is one, and return its output "+
		"and exit status. Each call has a new shell with no terminal and no input. Start servers with background."+bounded)
	add(s, call.runPython, pythonTool, nil, "Run Python in the sandbox, and return what it prints and the value of a last expression. "+
		"Variables and imports are kept between calls. Figures of matplotlib, and images that are passed to display(), are returned as images."+bounded)
	add(s, call.readFile, "read_file", readOnly, fmt.Sprintf("Read a file in the sandbox, %d KiB at a time. An image of up to %d MiB "+
		"is returned as an image, and other binary content as base64.", maxOutput>>10, maxImage>>20))
	add(s, call.writeFile, "write_file", changes, "Create or overwrite a file in the sandbox, and make its directory.")
	add(s, call.listFiles, "list_files", readOnly, "List a directory in the sandbox, with each file's mode and size."+bounded)
	add(s, call.waitFor, "wait_for", readOnly, "Wait until a port in the sandbox accepts connections (give port), a line appears in a file "+
		"(give path and pattern) or in a background command's output (give pid and pattern), or that command ends (give pid). "+
		"With pid, the command's latest output is returned even if the wait times out.")
	add(s, call.snapshot, "snapshot", &mcp.ToolAnnotations{DestructiveHint: new(false), OpenWorldHint: new(false)},
		fmt.Sprintf("Save the sandbox as it is now, and return a name from which the user can start others. A session can make %d.", maxSnapshots))
	add(s, call.reset, "reset", changes, "Discard all changes: return the sandbox to how it started. "+
		"Python's variables are lost. Time and budgets that were used stay used.")
	add(s, call.diff, "get_diff", readOnly, "Return the changes to the sandbox's workspace so far, as a git patch."+bounded)
}

// A call is one use of a tool, in a sandbox that is running.
type call struct {
	*session
	guest interact.Client
}

// add serves a tool whose arguments are an In. Its error becomes a result that the model reads.
func add[In any](server *mcp.Server, run func(call, context.Context, In) (*mcp.CallToolResult, error),
	name string, hints *mcp.ToolAnnotations, description string,
) {
	tool := &mcp.Tool{Name: name, Description: description, Annotations: hints}
	if _, none := any(*new(In)).(wire.None); none { // some models' APIs refuse a schema without properties
		tool.InputSchema = json.RawMessage(`{"type": "object", "properties": {}, "additionalProperties": false}`)
	}
	mcp.AddTool(server, tool, func(ctx context.Context, _ *mcp.CallToolRequest, in In) (*mcp.CallToolResult, any, error) {
		s := ctx.Value(sessionKey{}).(*session)
		guest, err := s.awaitGuest(ctx)
		if err != nil {
			return nil, nil, err
		}
		limit := callTimeout
		if timed, ok := any(in).(interface{ timeout() time.Duration }); ok {
			limit += timed.timeout()
		}
		bounded, cancel := context.WithTimeoutCause(ctx, limit, errors.New("the sandbox did not answer in time"))
		defer cancel()

		result, err := run(call{s, guest}, bounded, in)
		if err != nil && s.box.HasEnded(ctx) {
			return nil, nil, s.endedError(ctx)
		}
		if err != nil {
			result = failure(plainText(err.Error()))
		}
		if denials := s.newDenials(ctx); denials != "" {
			result.Content = append(result.Content, &mcp.TextContent{Text: denials})
		}
		return result, nil, nil
	})
}

// timed is the argument of tools that may take long.
type timed struct {
	Seconds float64 `json:"timeout_seconds,omitempty" jsonschema:"when to give up; 60 by default, and at most 3600"`
}

func (t timed) timeout() time.Duration {
	return cmp.Or(time.Duration(min(max(t.Seconds, 0), maxTimeout.Seconds())*float64(time.Second)), defaultTimeout)
}

var errTimeout = errors.New("the time is up")

// limit returns a context whose cause is errTimeout once the time, and more, has passed.
func (t timed) limit(ctx context.Context, more time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, t.timeout()+more, errTimeout)
}

func reply(text string, failed bool) *mcp.CallToolResult {
	return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: text}}, IsError: failed}
}

func success(text string) *mcp.CallToolResult { return reply(text, false) }
func failure(text string) *mcp.CallToolResult { return reply(text, true) }

// maxSnapshots keeps a loop from filling the node's store.
const maxSnapshots = 8

// snapshot chooses the name itself, or a model could replace a snapshot that others start from.
func (c call) snapshot(ctx context.Context, _ wire.None) (*mcp.CallToolResult, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.snapshots) == maxSnapshots {
		return nil, fmt.Errorf("this session has made its %d snapshots", maxSnapshots)
	}
	name := fmt.Sprintf("%s-%d", c.box.Name, len(c.snapshots)+1)
	made, err := c.box.Snapshot(ctx, control.SnapshotRequest{Name: name})
	if err != nil {
		return nil, err
	}
	c.snapshots = append(c.snapshots, name)
	what := "files"
	if made.HasMemory {
		what = "files and processes"
	}
	return success(fmt.Sprintf("Saved the sandbox's %s as snapshot %s", what, name)), nil
}

func (c call) reset(ctx context.Context, _ wire.None) (*mcp.CallToolResult, error) {
	if err := c.box.Reset(ctx); err != nil {
		return nil, err
	}
	return success("The sandbox is as it was at its start."), nil
}

func (c call) diff(ctx context.Context, _ wire.None) (*mcp.CallToolResult, error) {
	var patch clipBuffer
	changes, err := c.box.Diff(ctx, &patch)
	if err != nil {
		return nil, err
	}
	if changes.Error != "" {
		return nil, errors.New(changes.Error)
	}
	return success(annotate(patch.take(), "files changed in %s: %d", changes.Dir, changes.Changed)), nil
}
