package interact

import (
	"context"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// MaxProcesses is how many started processes a sandbox runs at once. Those that have
	// ended stay listed until their places are needed.
	MaxProcesses = 64
	// MaxReplay is how many bytes of each process's latest output are kept, at least.
	MaxReplay = 64 << 10
	// MaxTag is the length of the longest tag.
	MaxTag = 256

	inputChunk = 64 << 10
)

// A Command describes a process to start beside the task's own.
type Command struct {
	Argv []string `json:"argv"`
	// Env is added to the task's environment.
	Env map[string]string `json:"env,omitempty"`
	// Dir and User are understood as a Path's are.
	Dir  string `json:"dir,omitempty"`
	User string `json:"user,omitempty"`
	// Terminal gives it a terminal of that size, or of 24 by 80 if that is zero.
	Terminal *process.Size `json:"terminal,omitempty"`
	// Stdin keeps its input open. A terminal's always is.
	Stdin bool `json:"stdin,omitempty"`
	// Tag names it. No two running processes have the same.
	Tag string `json:"tag,omitempty"`
	// Timeout, if positive, is how long it may run before it is killed.
	Timeout time.Duration `json:"timeout_ns,omitempty"`
	// KillOnDisconnect kills the command when the caller that started it disconnects. It
	// also closes the command's input when that caller's input ends.
	KillOnDisconnect bool `json:"tied,omitempty"`
}

// check refuses a command that no program could be given.
func (c Command) check() error {
	const (
		maxText  = 128 << 10 // Linux's limit
		maxTotal = 512 << 10
	)
	switch {
	case len(c.Argv) == 0:
		return wire.Invalid.Errorf("no command was given")
	case len(c.Tag) > MaxTag:
		return wire.Invalid.Errorf("the tag is longer than %d bytes", MaxTag)
	}
	texts := slices.Clone(c.Argv)
	for name, value := range c.Env {
		if name == "" || strings.Contains(name, "=") {
			return wire.Invalid.Errorf("the name of a variable is empty or has an = in it")
		}
		texts = append(texts, name+"="+value)
	}
	total := 0
	for _, text := range texts {
		total += len(text) + 1
		switch {
		case len(text) >= maxText:
			return wire.Invalid.Errorf("an argument or variable is longer than the limit of 128 KiB: pass large input in a file")
		case total > maxTotal:
			return wire.Invalid.Errorf("the arguments and variables are longer than the limit of 512 KiB: pass large input in a file")
		case strings.ContainsRune(text, 0):
			return wire.Invalid.Errorf("an argument or variable has a NUL byte, which no program can receive")
		}
	}
	return Path{Path: c.Dir, User: c.User}.check()
}

// Abridge returns a copy of about the first size bytes of a command line.
func Abridge(argv []string, size int) (short []string, cut bool) {
	for _, arg := range argv {
		if len(arg) >= size {
			return append(short, strings.Clone(arg[:size])), true
		}
		short = append(short, arg)
		size -= len(arg) + 1
	}
	return short, false
}

// ProcessInfo describes a process that was started from outside.
type ProcessInfo struct {
	// PID is its number as the workload sees it.
	PID int    `json:"pid"`
	Tag string `json:"tag,omitempty"`
	// Argv and Env are the Command's, cut short after a kilobyte each.
	Argv     []string          `json:"argv"`
	Env      map[string]string `json:"env,omitempty"`
	Dir      string            `json:"dir"`
	Terminal bool              `json:"terminal,omitempty"`
	// Output counts the bytes of its standard output and error so far.
	Output int64 `json:"output"`
	// Exit is nil while it runs.
	Exit *process.Exit `json:"exit,omitempty"`
}

// A Selector picks a process by its PID, or else the latest with a tag.
type Selector struct {
	PID int    `json:"pid,omitempty"`
	Tag string `json:"tag,omitempty"`
}

// An AttachRequest asks for a process's output, after its first From bytes.
type AttachRequest struct {
	Selector
	From int64 `json:"from,omitempty"`
}

// Attached describes the process that was attached to.
type Attached struct {
	ProcessInfo
	// Missed counts the bytes that were asked for and are no longer kept.
	Missed int64 `json:"missed,omitempty"`
}

// An InputRequest writes to a process's input, and then perhaps closes it.
type InputRequest struct {
	Selector
	Data  []byte `json:"data,omitempty"`
	Close bool   `json:"close,omitempty"`
}

// A SignalRequest signals a process and its process group.
type SignalRequest struct {
	Selector
	Signal syscall.Signal `json:"signal"`
}

// A ResizeRequest changes the size of a process's terminal.
type ResizeRequest struct {
	Selector
	Size process.Size `json:"size"`
}

// A Process is an attachment to a process. None of the output is lost while it lasts,
// so the process is held up until Wait is called. Call Wait or Close.
type Process struct {
	Attached
	s *stream
}

// Wait connects stdio to the process, and returns its exit after the last of its output.
func (p *Process) Wait(stdio process.IO) (process.Exit, error) {
	defer p.s.Close()
	exit, err := process.Attach(p.s.ctx, p.s.Stream, stdio)
	return exit, p.s.cause(err)
}

// Close detaches from the process, which goes on unless it is tied.
func (p *Process) Close() error { return p.s.Close() }

// Start starts a process, and attaches to it.
func (c Client) Start(ctx context.Context, command Command) (*Process, error) {
	info, s, err := open(ctx, c, Start, command)
	if err != nil {
		return nil, err
	}
	return &Process{Attached{ProcessInfo: info}, s}, nil
}

// Run runs a command to its end, or kills it at the end of ctx.
func (c Client) Run(ctx context.Context, command Command, stdio process.IO) (process.Exit, error) {
	command.KillOnDisconnect, command.Stdin = true, true
	p, err := c.Start(ctx, command)
	if err != nil {
		return process.Exit{}, err
	}
	return p.Wait(stdio)
}

// Attach attaches to a process, which may have ended. The output after its first from
// bytes is replayed, as far as it is kept.
func (c Client) Attach(ctx context.Context, which Selector, from int64) (*Process, error) {
	attached, s, err := open(ctx, c, Attach, AttachRequest{which, from})
	if err != nil {
		return nil, err
	}
	return &Process{attached, s}, nil
}

// Processes lists the started processes, oldest first, with those lately ended.
func (c Client) Processes(ctx context.Context) ([]ProcessInfo, error) {
	return call(ctx, c, Processes, wire.None{})
}

// Input writes to a process's input or terminal.
func (c Client) Input(ctx context.Context, which Selector, data []byte) error {
	if len(data) == 0 {
		_, err := call(ctx, c, Input, InputRequest{Selector: which})
		return err
	}
	for chunk := range slices.Chunk(data, inputChunk) {
		if _, err := call(ctx, c, Input, InputRequest{Selector: which, Data: chunk}); err != nil {
			return err
		}
	}
	return nil
}

// CloseStdin ends a process's input. A terminal gets Ctrl-D.
func (c Client) CloseStdin(ctx context.Context, which Selector) error {
	_, err := call(ctx, c, Input, InputRequest{Selector: which, Close: true})
	return err
}

// Signal signals a process and its process group.
func (c Client) Signal(ctx context.Context, which Selector, signal syscall.Signal) error {
	_, err := call(ctx, c, Signal, SignalRequest{which, signal})
	return err
}

// Resize changes the size of a process's terminal.
func (c Client) Resize(ctx context.Context, which Selector, size process.Size) error {
	_, err := call(ctx, c, Resize, ResizeRequest{which, size})
	return err
}
