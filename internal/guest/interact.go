package guest

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// maxFileWork is how many operations on files go on at once. Each takes a thread.
const maxFileWork = 64

// A host receives callers from outside, and keeps what they leave behind.
type host struct {
	workload  func() *workload
	processes processes
	watchers  watchers
	fileWork  chan struct{}
}

// serveInteraction adds the operations of package interact.
func (a *server) serveInteraction(mux wire.Mux) {
	h := &host{workload: a.current, fileWork: make(chan struct{}, maxFileWork)}

	converse(mux, interact.Start, h.start)
	converse(mux, interact.Attach, h.processes.attach)
	answer(mux, interact.Processes, h.listProcesses)
	answer(mux, interact.Input, h.processes.input)
	answer(mux, interact.Signal, h.processes.signal)
	answer(mux, interact.Resize, h.processes.resize)

	answer(mux, interact.Stat, h.stat)
	answer(mux, interact.Mkdir, h.mkdir)
	answer(mux, interact.Move, h.move)
	answer(mux, interact.Remove, h.remove)
	converse(mux, interact.List, h.list)
	converse(mux, interact.Read, h.read)
	converse(mux, interact.Write, h.write)
	converse(mux, interact.Pack, h.pack)
	converse(mux, interact.Unpack, h.unpack)
	converse(mux, interact.Watch, h.watch)
	answer(mux, interact.Changes, h.watchers.changes)
	answer(mux, interact.Unwatch, h.watchers.unwatch)

	if a.vm != nil { // on the host's kernel the agent may not use the network at all
		converse(mux, interact.Dial, func(ctx context.Context, port uint16, s *wire.Stream) error {
			conn, err := interact.DialLoopback(ctx, port)
			if err != nil {
				return err
			}
			return interact.ServeConn(s, conn)
		})
	}
}

// converse serves an operation that goes on after its response.
func converse[Request, Response any](mux wire.Mux, op wire.Op[Request, Response], handle func(context.Context, Request, *wire.Stream) error) {
	op.HandleStream(mux, func(ctx context.Context, req Request, s *wire.Stream) error {
		return interact.WithCode(handle(ctx, req, s))
	})
}

// answer serves an operation that ends with its response, or when its caller leaves.
func answer[Request, Response any](mux wire.Mux, op wire.Op[Request, Response], handle func(context.Context, Request) (Response, error)) {
	converse(mux, op, func(ctx context.Context, req Request, s *wire.Stream) error {
		resp, err := handle(whileListening(ctx, s), req)
		if err != nil {
			return err
		}
		return s.Send(resp)
	})
}

// whileListening returns a context that ends with a stream whose caller has nothing
// more to say. Writes to the stream then fail, where they would have blocked.
func whileListening(ctx context.Context, s *wire.Stream) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		interact.AwaitHangUp(s)
		cancel()
		_ = s.Close()
	}()
	return ctx
}

// A visitor is a user of the workload for whom a caller acts.
type visitor struct {
	account
	workDir string
	names   *names // loaded at need
}

// admit looks up the user that a caller asks for. It runs inside. Whoever chose a user
// other than root for the task meant to confine it, and need not be the caller.
func (w *workload) admit(user string) (*visitor, error) {
	v := &visitor{account: w.user, workDir: w.workDir}
	if user != "" {
		asked, err := lookUpAccount(user)
		switch {
		case err != nil:
			return nil, wire.UnknownUser.Errorf("%v", err)
		case w.user.UID == 0:
			v.account = asked
		case asked.UID != w.user.UID || !slices.Contains(w.user.Groups, asked.GID):
			return nil, wire.Permission.Errorf(
				"user %q is refused: the task runs as user %d, and only a task that runs as root can act as another", user, w.user.UID)
		}
	}
	var home unix.Stat_t
	if v.workDir == "/" && unix.Stat(v.Home, &home) == nil && home.Mode&unix.S_IFMT == unix.S_IFDIR {
		v.workDir = v.Home
	}
	return v, nil
}

// resolve makes a path absolute.
func (v *visitor) resolve(path string) string {
	switch {
	case path == "~" || strings.HasPrefix(path, "~/"):
		return filepath.Join(v.Home, path[1:])
	case filepath.IsAbs(path):
		return filepath.Clean(path)
	}
	return filepath.Join(v.workDir, path)
}

// as runs f on a thread that has the workload's root, and no more rights than a command
// of the user's has. The kernel so decides what f may do, wherever links lead. The
// agent is not in the /proc that f sees, and the keeper is beyond it without
// CAP_SYS_PTRACE.
func (w *workload) as(user string, f func(*visitor) error) error {
	return w.inside(func() error {
		if err := limitCapabilities(); err != nil { // first, as /etc/passwd may be a link too
			return fmt.Errorf("limit capabilities: %w", err)
		}
		v, err := w.admit(user)
		if err != nil {
			return err
		}
		if err := changeUser(v.account); err != nil {
			return wire.UnknownUser.Errorf("become user %d: %v", v.UID, err)
		}
		return f(v)
	})
}

// visit waits for its turn, and then runs f as p's user with p's absolute path.
func (h *host) visit(ctx context.Context, p interact.Path, f func(v *visitor, path string) error) error {
	select {
	case h.fileWork <- struct{}{}:
		defer func() { <-h.fileWork }()
	case <-ctx.Done():
		return ctx.Err()
	}
	return h.workload().as(p.User, func(v *visitor) error { return f(v, v.resolve(p.Path)) })
}

// listProcesses fails as soon as the workload is ending, which the supervisor may not have
// heard yet. That is how a caller tells why its command was killed.
func (h *host) listProcesses(ctx context.Context, none wire.None) ([]interact.ProcessInfo, error) {
	if err := h.workload().inside(func() error { return nil }); err != nil {
		return nil, err
	}
	return h.processes.list(ctx, none)
}
