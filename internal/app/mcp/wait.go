package mcp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	pollInterval = 200 * time.Millisecond
	// maxLine is how much of a line is searched.
	maxLine = 16 << 10
)

type waitArgs struct {
	Port    uint16 `json:"port,omitempty"    jsonschema:"a TCP port on the sandbox's localhost"`
	PID     int    `json:"pid,omitempty"     jsonschema:"a command that was started with background"`
	Path    string `json:"path,omitempty"    jsonschema:"a file, which need not exist yet"`
	Pattern string `json:"pattern,omitempty" jsonschema:"a regular expression (RE2) to find in a line"`
	timed
}

func (c call) waitFor(ctx context.Context, args waitArgs) (*mcp.CallToolResult, error) {
	pattern, err := regexp.Compile(args.Pattern)
	if err != nil {
		return nil, fmt.Errorf("pattern: %w", err)
	}
	ctx, cancel := args.limit(ctx, 0)
	defer cancel()

	var output clipBuffer
	var outcome string
	switch port, pid, path, line := args.Port != 0, args.PID != 0, args.Path != "", args.Pattern != ""; {
	case port && !pid && !path && !line:
		outcome, err = c.awaitPort(ctx, args.Port)
	case path && line && !port && !pid:
		outcome, err = c.awaitLine(ctx, args.Path, &lineMatcher{pattern: pattern})
	case pid && line && !port && !path:
		outcome, err = c.awaitProcess(ctx, args.PID, io.MultiWriter(&output, &lineMatcher{pattern: pattern}))
		if err == nil {
			return failure(annotate(output.take(), "no line matched, and %s", outcome)), nil
		}
	case pid && !port && !path:
		outcome, err = c.awaitProcess(ctx, args.PID, &output)
	default:
		return nil, errors.New("give port alone, or path and pattern, or pid with or without pattern")
	}

	if line, found := errors.AsType[foundLine](err); found {
		outcome, err = "found the line: "+plainText(string(line)), nil
	}
	if errors.Is(err, errTimeout) {
		return failure(annotate(output.take(), "after %s, %s", args.timeout(), outcome)), nil
	}
	return success(annotate(output.take(), "%s", outcome)), err
}

// Each await function says how things stand when it ends, even if the time is up.

func (c call) awaitPort(ctx context.Context, port uint16) (string, error) {
	for {
		conn, err := c.guest.Dial(ctx, port)
		if err == nil {
			return fmt.Sprintf("port %d accepts connections", port), conn.Close()
		}
		if errors.Is(err, wire.NotListening) {
			err = sleep(ctx)
		}
		if err != nil {
			return fmt.Sprintf("nothing listens on port %d of localhost", port), err
		}
	}
}

func (c call) awaitLine(ctx context.Context, path string, lines *lineMatcher) (string, error) {
	state := "the file does not exist"
	var offset int64
	for {
		file, info, err := c.guest.Read(ctx, interact.Path{Path: path}, offset)
		if err == nil {
			var n int64
			n, err = io.Copy(lines, file)
			_ = file.Close()
			state = "no line of the file matches"
			if n == 0 && info.Size < offset { // it was truncated
				offset, lines.line = 0, nil
			}
			offset += n
		}
		if err == nil || errors.Is(err, wire.NotFound) {
			err = sleep(ctx)
		}
		if err != nil {
			return state, err
		}
	}
}

func (c call) awaitProcess(ctx context.Context, pid int, output io.Writer) (string, error) {
	const running = "the command is still running"
	attached, err := c.guest.Attach(ctx, interact.Selector{PID: pid}, 0)
	if err != nil {
		return running, err
	}
	exit, err := attached.Wait(process.IO{Stdout: output, Stderr: output})
	if err != nil {
		return running, err
	}
	return "the command ended with " + describeExit(exit), nil
}

func sleep(ctx context.Context) error {
	select {
	case <-time.After(pollInterval):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// A foundLine is the error with which a lineMatcher stops its writer.
type foundLine string

func (l foundLine) Error() string { return string(l) }

// A lineMatcher searches the lines that are written to it. It does not wait for a line's end,
// since a prompt has none.
type lineMatcher struct {
	pattern *regexp.Regexp
	line    []byte
}

func (f *lineMatcher) Write(p []byte) (int, error) {
	for piece := range bytes.Lines(p) {
		f.line = append(f.line, piece[:min(len(piece), maxLine-len(f.line))]...)
		if line := styling.ReplaceAll(bytes.TrimRight(f.line, "\r\n"), nil); f.pattern.Match(line) {
			return 0, foundLine(line)
		}
		if bytes.HasSuffix(piece, []byte("\n")) {
			f.line = f.line[:0]
		}
	}
	return len(p), nil
}
