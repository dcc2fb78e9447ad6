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
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A processTable holds the commands that were started with interact.Start.
type processTable struct {
	mu       sync.Mutex
	all      []*listedCommand // oldest first
	starting []string         // the tags of those that have a place, and no process yet
}

// A listedCommand is an entry of a processTable.
type listedCommand struct {
	*command
	info interact.ProcessInfo // what does not change
}

func (p *listedCommand) describe() interact.ProcessInfo {
	info := p.info
	if p.hasEnded() {
		info.Exit = &p.exit
	}
	info.Output = p.output.size()
	return info
}

func (h *interactServer) start(ctx context.Context, req interact.Command, s *wire.Stream) error {
	if err := h.processes.reserve(req.Tag); err != nil {
		return err
	}
	p, err := h.workload().startListed(req)
	h.processes.finishReservation(req.Tag, p)
	if err != nil {
		return err
	}
	kill := func() { _ = p.kill(syscall.SIGKILL) } // it may have ended
	reader := p.output.addReader(0)
	go func() {
		if req.Timeout > 0 {
			timer := time.AfterFunc(req.Timeout, kill)
			defer timer.Stop()
		}
		p.wait(nil)
		p.streams.discard()
	}()
	if req.KillOnDisconnect {
		defer kill()
	}
	return p.serve(ctx, s, p.describe(), reader, req.KillOnDisconnect)
}

// startListed starts a command as the user that a caller asks for.
func (w *workload) startListed(req interact.Command) (*listedCommand, error) {
	config := w.launchConfig(req.Argv)
	err := w.asUser(req.User, func(c *actingUser) error {
		otherUser := c.UID != w.user.UID
		if otherUser {
			config.Env["HOME"] = c.Home
		}
		if name := readNames().users[uint32(c.UID)]; name != "" && (otherUser || config.Env["USER"] == "") {
			config.Env["USER"], config.Env["LOGNAME"] = name, name
		}
		config.User, config.WorkDir = c.account, c.resolve(req.Dir)
		return nil
	})
	if err != nil {
		return nil, err
	}
	maps.Copy(config.Env, req.Env)

	c, err := w.start(config, req.Terminal)
	if failure, ok := errors.AsType[*launchError](err); ok {
		return nil, failure.code().Wrap(failure)
	} else if err != nil {
		return nil, err
	}
	c.pid, err = innerPID(c.process)
	if err != nil {
		_ = c.process.Kill()
		c.wait(nil)
		c.streams.close()
		return nil, err
	}
	if !req.Stdin && req.Terminal == nil {
		c.streams.endInput()
	}
	info := interact.ProcessInfo{PID: c.pid, Tag: req.Tag, Env: abridgeEnv(req.Env), Dir: config.WorkDir, Terminal: req.Terminal != nil}
	info.Argv, _ = interact.Abridge(req.Argv, maxListed)
	return &listedCommand{c, info}, nil
}

func (f *launchError) code() wire.Code {
	switch f.ExitCode {
	case notFound:
		return wire.NoCommand
	case cannotExecute:
		return wire.CannotRun
	}
	return wire.Invalid
}

// maxListed is how much is kept of a command line, and again of an environment. A list of
// all processes must fit in a frame.
const maxListed = 1 << 10

func abridgeEnv(env map[string]string) map[string]string {
	short, room := map[string]string{}, maxListed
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
	if err := errors.Join(err, readErr); err != nil {
		return 0, fmt.Errorf("find the number of the process: %w", err)
	}
	_, numbers, _ := strings.Cut(string(status), "\nNSpid:")
	numbers, _, _ = strings.Cut(numbers, "\n")
	return strconv.Atoi(numbers[strings.LastIndexByte(numbers, '\t')+1:])
}

// reserve makes room for a process. Call fill next.
func (t *processTable) reserve(tag string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	hasTag := func(p *listedCommand) bool { return p.info.Tag == tag && !p.hasEnded() }
	if tag != "" && (slices.Contains(t.starting, tag) || slices.ContainsFunc(t.all, hasTag)) {
		return wire.Exists.Errorf("a running process has the tag %q", tag)
	}
	if len(t.all)+len(t.starting) >= interact.MaxProcesses {
		oldest := slices.IndexFunc(t.all, (*listedCommand).hasEnded)
		if oldest < 0 {
			return wire.Limit.Errorf("the sandbox already runs %d commands, which is the limit: wait for one or kill it", interact.MaxProcesses)
		}
		t.all = slices.Delete(t.all, oldest, oldest+1)
	}
	t.starting = append(t.starting, tag)
	return nil
}

// finishReservation puts a process in the place that was reserved, or frees that if p is nil.
func (t *processTable) finishReservation(tag string, p *listedCommand) {
	t.mu.Lock()
	defer t.mu.Unlock()
	place := slices.Index(t.starting, tag)
	t.starting = slices.Delete(t.starting, place, place+1)
	if p != nil {
		t.all = append(t.all, p)
	}
}

func (t *processTable) find(which interact.Selector) (*listedCommand, error) {
	if which == (interact.Selector{}) {
		return nil, wire.Invalid.Errorf("name a process by its PID or its tag")
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range slices.Backward(t.all) {
		if p.info.PID == which.PID || which.PID == 0 && p.info.Tag == which.Tag {
			return p, nil
		}
	}
	if which.PID == 0 {
		return nil, wire.NotFound.Errorf("no process has the tag %q", which.Tag)
	}
	return nil, wire.NotFound.Errorf("no process that was started from outside has the PID %d", which.PID)
}

func (t *processTable) attach(ctx context.Context, req interact.AttachRequest, s *wire.Stream) error {
	p, err := t.find(req.Selector)
	if err != nil {
		return err
	}
	reader := p.output.addReader(req.From)
	return p.serve(ctx, s, interact.Attached{ProcessInfo: p.describe(), Missed: max(0, reader.at-req.From)}, reader, false)
}

// listProcesses fails as soon as the workload is ending, which the supervisor may not have
// heard yet. That is how a caller tells why its command was killed.
func (h *interactServer) listProcesses(context.Context, wire.None) ([]interact.ProcessInfo, error) {
	if err := h.workload().inWorkloadRoot(func() error { return nil }); err != nil {
		return nil, err
	}
	h.processes.mu.Lock()
	defer h.processes.mu.Unlock()
	list := make([]interact.ProcessInfo, len(h.processes.all))
	for i, p := range h.processes.all {
		list[i] = p.describe()
	}
	return list, nil
}

func (t *processTable) input(ctx context.Context, req interact.InputRequest) (wire.None, error) {
	p, err := t.find(req.Selector)
	if err != nil {
		return wire.None{}, err
	}
	return wire.None{}, p.write(ctx, req.Data, req.Close)
}

func (t *processTable) signal(_ context.Context, req interact.SignalRequest) (wire.None, error) {
	p, err := t.find(req.Selector)
	if err != nil {
		return wire.None{}, err
	}
	return wire.None{}, p.kill(req.Signal)
}

func (t *processTable) resize(_ context.Context, req interact.ResizeRequest) (wire.None, error) {
	p, err := t.find(req.Selector)
	switch {
	case err != nil:
		return wire.None{}, err
	case p.hasEnded():
		return wire.None{}, p.errEnded()
	case !p.info.Terminal:
		return wire.None{}, wire.Invalid.Errorf("process %d has no terminal", p.pid)
	}
	return wire.None{}, p.streams.setSize(req.Size)
}
