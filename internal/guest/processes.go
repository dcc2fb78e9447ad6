package guest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// processes are those that were started from outside.
type processes struct {
	mu       sync.Mutex
	all      []*started // oldest first
	starting []string   // the tags of those that have a place, and no process yet
}

func (h *host) start(ctx context.Context, c interact.Command, s *wire.Stream) error {
	if err := h.processes.reserve(c.Tag); err != nil {
		return err
	}
	p, err := h.workload().startFor(c)
	h.processes.fill(c.Tag, p)
	if err != nil {
		return err
	}
	reader := p.output.join(0)
	go p.run(c.Timeout)
	if c.Tied {
		defer func() { _ = p.kill(syscall.SIGKILL) }() // it has usually ended
	}
	return p.serve(ctx, s, p.describe(), reader, c.Tied)
}

// startFor starts a caller's command.
func (w *workload) startFor(c interact.Command) (*started, error) {
	orders := w.orders(c.Argv)
	err := w.as(c.User, func(v *visitor) error {
		if v.UID != w.user.UID {
			orders.Env["HOME"] = v.Home
		}
		if name := readNames().users[uint32(v.UID)]; name != "" && (v.UID != w.user.UID || orders.Env["USER"] == "") {
			orders.Env["USER"], orders.Env["LOGNAME"] = name, name
		}
		orders.User, orders.WorkDir = v.account, v.resolve(c.Dir)
		return nil
	})
	if err != nil {
		return nil, err
	}
	maps.Copy(orders.Env, c.Env)

	command, streams, err := w.start(orders, c.Terminal)
	if f, ok := errors.AsType[*failure](err); ok {
		return nil, f.code().Errorf("%s", f.Message)
	} else if err != nil {
		return nil, err
	}
	if !c.Stdin && !streams.isTerminal() {
		_ = streams.stdin.Close()
	}
	p := &started{command: command, streams: streams, output: newReplay(), typing: make(chan struct{}, 1), ended: make(chan struct{})}
	p.info = interact.ProcessInfo{Tag: c.Tag, Env: abridgeEnv(c.Env), Dir: orders.WorkDir, Terminal: streams.isTerminal()}
	p.info.Argv, _ = interact.Abridge(c.Argv, listed)
	if p.info.PID, err = innerPID(command); err != nil {
		_ = command.Kill()
		go p.run(0)
		return nil, err
	}
	return p, nil
}

func (f *failure) code() wire.Code {
	switch f.ExitCode {
	case notFound:
		return wire.NoCommand
	case cannotExecute:
		return wire.CannotRun
	}
	return wire.Invalid
}

// listed is how much is kept of a command line, and again of an environment. A list of
// all processes must fit in a frame.
const listed = 1 << 10

func abridgeEnv(env map[string]string) map[string]string {
	short, room := map[string]string{}, listed
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if size := len(name) + len(env[name]) + 1; size <= room {
			short[name] = env[name]
			room -= size
		}
	}
	return short
}

// innerPID returns the number that the workload has for a child of ours. Our /proc may
// be that of an outer namespace, where the child has yet another.
func innerPID(child *os.Process) (int, error) {
	var status []byte
	var readErr error
	err := child.WithHandle(func(pidfd uintptr) { status, readErr = os.ReadFile(fmt.Sprint("/proc/self/fdinfo/", pidfd)) })
	if err = errors.Join(err, readErr); err != nil {
		return 0, fmt.Errorf("find the number of the process: %w", err)
	}
	_, numbers, _ := strings.Cut(string(status), "\nNSpid:")
	numbers, _, _ = strings.Cut(numbers, "\n")
	return strconv.Atoi(numbers[strings.LastIndexByte(numbers, '\t')+1:])
}

// reserve makes room for a process. Call fill next.
func (ps *processes) reserve(tag string) error {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	hasTag := func(p *started) bool { return p.info.Tag == tag && !p.hasEnded() }
	if tag != "" && (slices.Contains(ps.starting, tag) || slices.ContainsFunc(ps.all, hasTag)) {
		return wire.Exists.Errorf("a running process has the tag %q", tag)
	}
	if len(ps.all)+len(ps.starting) >= interact.MaxProcesses {
		oldest := slices.IndexFunc(ps.all, (*started).hasEnded)
		if oldest < 0 {
			return wire.Limit.Errorf("the sandbox already runs %d commands, which is the limit: wait for one or kill it", interact.MaxProcesses)
		}
		ps.all = slices.Delete(ps.all, oldest, oldest+1)
	}
	ps.starting = append(ps.starting, tag)
	return nil
}

// fill puts a process in the place that was reserved, or frees that if p is nil.
func (ps *processes) fill(tag string, p *started) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	place := slices.Index(ps.starting, tag)
	ps.starting = slices.Delete(ps.starting, place, place+1)
	if p != nil {
		ps.all = append(ps.all, p)
	}
}

func (ps *processes) find(which interact.Selector) (*started, error) {
	if which == (interact.Selector{}) {
		return nil, wire.Invalid.Errorf("name a process by its PID or its tag")
	}
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for _, p := range slices.Backward(ps.all) {
		if p.info.PID == which.PID || which.PID == 0 && p.info.Tag == which.Tag {
			return p, nil
		}
	}
	if which.PID == 0 {
		return nil, wire.NotFound.Errorf("no process has the tag %q", which.Tag)
	}
	return nil, wire.NotFound.Errorf("no process that was started from outside has the PID %d", which.PID)
}

func (ps *processes) attach(ctx context.Context, req interact.AttachRequest, s *wire.Stream) error {
	p, err := ps.find(req.Selector)
	if err != nil {
		return err
	}
	reader := p.output.join(req.From)
	return p.serve(ctx, s, interact.Attached{ProcessInfo: p.describe(), Missed: max(0, reader.at-req.From)}, reader, false)
}

func (ps *processes) list(context.Context, wire.None) ([]interact.ProcessInfo, error) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	list := make([]interact.ProcessInfo, len(ps.all))
	for i, p := range ps.all {
		list[i] = p.describe()
	}
	return list, nil
}

func (ps *processes) input(ctx context.Context, req interact.InputRequest) (wire.None, error) {
	p, err := ps.find(req.Selector)
	if err == nil {
		err = p.write(ctx, req.Data, req.Close)
	}
	return wire.None{}, err
}

func (ps *processes) signal(_ context.Context, req interact.SignalRequest) (wire.None, error) {
	p, err := ps.find(req.Selector)
	if err == nil {
		err = p.kill(req.Signal)
	}
	return wire.None{}, err
}

func (ps *processes) resize(_ context.Context, req interact.ResizeRequest) (wire.None, error) {
	p, err := ps.find(req.Selector)
	switch {
	case err != nil:
	case p.hasEnded():
		err = p.errEnded()
	case !p.info.Terminal:
		err = wire.Invalid.Errorf("process %d has no terminal", p.info.PID)
	default:
		err = p.streams.setSize(req.Size)
	}
	return wire.None{}, err
}
