package mcp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/templates"
)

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
		images := p.current.output.takeImages()
		if output == "" && len(images) > 0 {
			return &mcp.CallToolResult{Content: images, IsError: raised}, nil
		}
		result := reply(cmp.Or(output, "[no output]"), raised)
		result.Content = append(result.Content, images...)
		return result, nil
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

// An interpreter is a running [templates.PythonKernel].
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
		command := interact.Command{Argv: []string{"python3", "-u", "-c", templates.PythonKernel, marker}}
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

const (
	// maxImages is how many images one result may carry.
	maxImages = 8
	// maxEvent has room for an image in both of its formats.
	maxEvent = 3 * maxImage
)

// A cellWriter clips an interpreter's output, and takes out the events in it. Each is a marker and a line of JSON.
type cellWriter struct {
	clipBuffer
	marker  []byte
	ends    chan bool // whether the code raised
	pending []byte    // the start of an event, or what may turn out to be a marker
	inEvent bool

	imagesMu sync.Mutex
	images   []mcp.Content
}

func (c *cellWriter) Write(p []byte) (int, error) {
	c.pending = append(c.pending, p...)
	for {
		separator := c.marker
		if c.inEvent {
			separator = []byte("\n")
		}
		before, after, found := bytes.Cut(c.pending, separator)
		if !found {
			break
		}
		if c.inEvent {
			c.handle(before)
		} else {
			_, _ = c.clipBuffer.Write(before)
		}
		c.pending, c.inEvent = after, !c.inEvent
	}
	if c.inEvent {
		c.pending = c.pending[:min(len(c.pending), maxEvent)]
		return len(p), nil
	}
	safe := max(0, len(c.pending)-len(c.marker))
	_, _ = c.clipBuffer.Write(c.pending[:safe])
	c.pending = c.pending[safe:]
	return len(p), nil
}

func (c *cellWriter) handle(line []byte) {
	var event struct {
		Type      string
		Failed    bool
		PNG, JPEG []byte
	}
	_ = json.Unmarshal(line, &event) // one that was cut short has no image
	if event.Type == "end" {
		select {
		case c.ends <- event.Failed:
		default: // nobody asked
		}
		return
	}
	c.imagesMu.Lock()
	defer c.imagesMu.Unlock()
	for _, image := range [][]byte{event.PNG, event.JPEG} {
		if kind := http.DetectContentType(image); slices.Contains(imageTypes, kind) && len(image) <= maxImage && len(c.images) < maxImages {
			c.images = append(c.images, &mcp.ImageContent{MIMEType: kind, Data: image})
			return
		}
	}
	fmt.Fprintf(&c.clipBuffer, "[an image is left out: a result has up to %d, of %d MiB each]\n", maxImages, maxImage>>20)
}

// takeImages returns the images so far, and forgets them.
func (c *cellWriter) takeImages() (images []mcp.Content) {
	c.imagesMu.Lock()
	defer c.imagesMu.Unlock()
	images, c.images = c.images, nil
	return images
}

// flush follows the last Write.
func (c *cellWriter) flush() {
	if !c.inEvent {
		_, _ = c.clipBuffer.Write(c.pending)
	}
}
