package harbor

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// rootUser needs no entry in an image.
const rootUser = "0"

// services are where a task's commands run: the sandbox itself, or the containers of a Compose file in it.
type services interface {
	// exec returns when a command ends. What it has started goes on, unless its time ran out.
	exec(ctx context.Context, c command) (exit, error)
	// put extracts an archive into a directory of the main service, which it makes.
	put(ctx context.Context, dir string, archive io.Reader) error
	// get gives read an archive of a file or a directory. The error is [wire.NotFound] if there is none.
	get(ctx context.Context, service, source string, read func(io.Reader) error) error
	// stopMain stops the main service, if there are others.
	stopMain(ctx context.Context) error
}

// A command is a line for a shell. What it leaves out is as its service's image has it.
type command struct {
	script string
	// args are the script's $1 and so on.
	args               []string
	service, user, dir string
	env                map[string]string
	timeout            time.Duration
}

// argv has bash for the main service, as in Harbor. Another need not have it.
func (c command) argv() []string {
	shell := "bash"
	if c.service != mainService {
		shell = "sh"
	}
	return append([]string{shell, "-c", c.script, shell}, c.args...)
}

// An exit is how a command ended.
type exit struct {
	code     int
	timedOut bool
	output   tail
}

// err returns a [failure] unless the command succeeded.
func (e exit) err(what string) error {
	switch {
	case e.timedOut:
		return failure(what + " ran out of time")
	case e.code != 0:
		return failure(fmt.Sprintf("%s exited with %d: %q", what, e.code, bytes.TrimSpace(e.output)))
	}
	return nil
}

// A tail keeps the end of what is written to it.
type tail []byte

func (t *tail) Write(p []byte) (int, error) {
	const size = 400
	*t = append(*t, p[max(0, len(p)-size):]...)
	*t = (*t)[max(0, len(*t)-size):]
	return len(p), nil
}

// runToEnd runs a command that is not tied to its caller, since that would end the servers that it starts.
func runToEnd(ctx context.Context, guest interact.Client, c interact.Command) (e exit, err error) {
	// The guest keeps the time too, but a workload can change its clock.
	const patience = time.Minute
	if c.Timeout > 0 {
		var cancel func()
		ctx, cancel = context.WithTimeoutCause(ctx, c.Timeout+patience, failure("a command could not be ended when its time was up"))
		defer cancel()
	}
	began := time.Now()
	p, err := guest.Start(ctx, c)
	if err != nil {
		return e, err
	}
	ended, err := p.Wait(process.IO{Stdout: &e.output, Stderr: &e.output})
	if err != nil {
		return e, cmp.Or(context.Cause(ctx), err)
	}
	e.code, e.timedOut = ended.Code, c.Timeout > 0 && ended.Signal != 0 && time.Since(began) >= c.Timeout
	return e, nil
}

// direct is the one service of a task with no Compose file.
type direct struct {
	guest interact.Client
	// user and dir are the image's.
	user, dir string
}

func (d direct) exec(ctx context.Context, c command) (exit, error) {
	return runToEnd(ctx, d.guest, interact.Command{Argv: c.argv(), Env: c.env, User: cmp.Or(c.user, d.user), Dir: cmp.Or(c.dir, d.dir, "/"), Timeout: c.timeout})
}

func (d direct) put(ctx context.Context, dir string, archive io.Reader) error {
	_, err := d.guest.Unpack(ctx, interact.Path{Path: dir}, archive)
	return err
}

func (d direct) get(ctx context.Context, _, source string, read func(io.Reader) error) error {
	archive, _, err := d.guest.Pack(ctx, interact.Path{Path: source})
	if err != nil {
		return err
	}
	defer archive.Close()
	return read(archive)
}

func (direct) stopMain(context.Context) error { return nil }

// run runs a command, with the environment's directory and variables if it is the main service's.
func (s *sandbox) run(ctx context.Context, c command) (exit, error) {
	c.service = cmp.Or(c.service, mainService)
	if c.service == mainService {
		c.dir, c.env = cmp.Or(c.dir, s.workdir), build.Merged(s.vars, c.env)
	}
	return s.exec(ctx, c)
}

// must runs a command that has to succeed.
func (s *sandbox) must(ctx context.Context, what string, c command) error {
	e, err := s.run(ctx, c)
	if wire.IsRemote(err) {
		return fmt.Errorf("%s: %w", what, err)
	}
	return cmp.Or(err, e.err(what))
}

// asRoot runs a short script of our own.
func (s *sandbox) asRoot(ctx context.Context, what, script string, args ...string) error {
	return s.must(ctx, what, command{script: script, args: args, user: rootUser, dir: "/", timeout: overhead})
}

// empty leaves directories empty and open to all. Each may be a mount point.
func (s *sandbox) empty(ctx context.Context, dirs ...string) error {
	return s.asRoot(ctx, "emptying "+dirs[0], `for d; do rm -rf -- "$d" 2>/dev/null; mkdir -p -- "$d" && chmod 777 -- "$d" && [ -z "$(ls -A -- "$d")" ] || exit; done`, dirs...)
}

// upload copies a directory of this machine into one of the sandbox.
func (s *sandbox) upload(ctx context.Context, source, dir string, selected map[string]bool) error {
	archive := pack(source, ".", selected)
	defer archive.Close()
	if err := s.put(ctx, dir, archive); err != nil {
		return fmt.Errorf("copy files to %s: %w", dir, err)
	}
	return nil
}

// absolute returns a path of the main service, which may start at its working directory.
func (s *sandbox) absolute(name string) string {
	if path.IsAbs(name) {
		return name
	}
	return path.Join(s.workdir, name)
}

// awaitHealth follows Docker's rules for a health check, which may be nil.
func (s *sandbox) awaitHealth(ctx context.Context, h *healthcheck, user string) error {
	for began, failures := time.Now(), 0; h != nil; {
		isStarting := time.Since(began) < h.startPeriod
		e, err := s.run(ctx, command{script: h.command, user: user, timeout: h.timeout})
		if err != nil || e.code == 0 {
			return err
		}
		pause := h.startInterval
		if !isStarting {
			pause, failures = h.interval, failures+1
		}
		if !isStarting && failures >= h.retries {
			return e.err("the health check")
		}
		if err := sleep(ctx, pause); err != nil {
			return err
		}
	}
	return nil
}

// longest returns the most time that a health check, which may be nil, can take.
func (h *healthcheck) longest() time.Duration {
	if h == nil {
		return 0
	}
	return h.startPeriod + time.Duration(max(h.retries, 1))*(h.timeout+h.interval)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
