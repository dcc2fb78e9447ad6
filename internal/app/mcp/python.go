package mcp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

//go:embed interpreter.py
var interpreterSource string

// interruptGrace is how long an interpreter gets to start and to interrupt its own code.
const interruptGrace = 15 * time.Second

// python is a session's interpreter, which runs one piece of code at a time.
type python struct {
	lock    chan struct{} // holds a token while current is in use
	current *interpreter
}

type pythonArgs struct {
	Code string `json:"code" jsonschema:"the Python code"`
	timed
}

func (c call) runPython(ctx context.Context, args pythonArgs) (*mcp.CallToolResult, error) {
	p := &c.python
	select {
	case p.lock <- struct{}{}:
		defer func() { <-p.lock }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	var preface string
	if p.current != nil && p.current.hasEnded() {
		p.current, preface = nil, "[this is a new interpreter: the variables of earlier calls are gone]\n"
	}
	if p.current == nil {
		p.current = startInterpreter(c.ctx, c.guest)
	}

	ctx, cancel := args.limit(ctx, interruptGrace)
	defer cancel()
	raised, err := p.current.run(ctx, args.Code, args.timeout())
	output := preface + p.current.output.take()
	switch {
	case err == nil:
		return reply(cmp.Or(output, "[no output]"), raised), nil
	case errors.Is(err, errTimeout):
		return failure(annotate(output, "the code could not be interrupted after %s, so Python was killed", args.timeout())), nil
	case errors.Is(err, errExited):
		return failure(annotate(output, "Python ended with %s", describeExit(p.current.exit))), nil
	case errors.Is(err, wire.NoCommand):
		p.current = nil
		return nil, errors.New("the sandbox's image has no python3; use " + commandTool)
	}
	return nil, err
}

var errExited = errors.New("the interpreter exited")

// An interpreter is a running interpreter.py.
type interpreter struct {
	input  io.Writer
	output cellWriter
	kill   context.CancelFunc

	ended chan struct{} // closed when these are set
	exit  process.Exit
	err   error
}

func startInterpreter(ctx context.Context, guest interact.Client) *interpreter {
	stdin, input := io.Pipe()
	marker := rand.Text()
	i := &interpreter{input: input, output: cellWriter{marker: []byte(marker), ends: make(chan bool, 1)}, ended: make(chan struct{})}
	ctx, i.kill = context.WithCancel(ctx)
	go func() {
		defer close(i.ended)
		defer stdin.Close()
		defer i.kill()
		command := interact.Command{Argv: []string{"python3", "-u", "-c", interpreterSource, marker}}
		i.exit, i.err = guest.Run(ctx, command, process.IO{Stdin: stdin, Stdout: &i.output, Stderr: &i.output.clipBuffer})
		i.output.flush()
	}()
	return i
}

func (i *interpreter) hasEnded() bool {
	select {
	case <-i.ended:
		return true
	default:
		return false
	}
}

// run reports whether the code raised an exception. After an error the interpreter has ended.
func (i *interpreter) run(ctx context.Context, code string, limit time.Duration) (raised bool, err error) {
	go func() {
		// This fails only if the interpreter has ended.
		_ = json.NewEncoder(i.input).Encode(map[string]any{"code": code, "seconds": limit.Seconds()})
	}()
	select {
	case raised := <-i.output.ends:
		return raised, nil
	case <-i.ended:
		return false, cmp.Or(i.err, errExited)
	case <-ctx.Done():
		i.kill()
		<-i.ended
		return false, context.Cause(ctx)
	}
}

// A cellWriter clips an interpreter's output, less the markers that end each piece of code.
type cellWriter struct {
	clipBuffer
	marker  []byte
	ends    chan bool // whether the code raised
	pending []byte    // may turn out to be a marker
}

func (c *cellWriter) Write(p []byte) (int, error) {
	c.pending = append(c.pending, p...)
	for {
		before, after, found := bytes.Cut(c.pending, c.marker)
		if !found || len(after) == 0 {
			break
		}
		_, _ = c.clipBuffer.Write(before)
		select {
		case c.ends <- after[0] != '0':
		default: // nobody asked
		}
		c.pending = after[1:]
	}
	safe := max(0, len(c.pending)-len(c.marker))
	_, _ = c.clipBuffer.Write(c.pending[:safe])
	c.pending = c.pending[safe:]
	return len(p), nil
}

// flush follows the last Write.
func (c *cellWriter) flush() { _, _ = c.clipBuffer.Write(c.pending) }
