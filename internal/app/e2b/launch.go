package e2b

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
)

const (
	// rootUser needs no entry in an image.
	rootUser = "0"
	// readyTimeout and readyInterval are E2B's.
	readyTimeout  = 10 * time.Minute
	readyInterval = 2 * time.Second
)

// Docker's package enables its service, which at E2B systemd has started before a sandbox is handed out.
const (
	unlessDocker = "[ -L /etc/systemd/system/multi-user.target.wants/docker.service ] || exit 0; "
	startDocker  = unlessDocker + "mkdir -p /var/log && exec dockerd >/var/log/dockerd.log 2>&1"
	dockerReady  = unlessDocker + "docker version >/dev/null 2>&1"
)

// The SDKs turn a Dockerfile's CMD into a start command, and guess that it is ready after a sleep of 20
// seconds. Most CMDs of tasks only keep a container alive, and have nothing to wait for.
var (
	idleSyntax  = lazyRegexp(`^((/usr)?(/bin/)?(ba)?sh -c )?'?(/usr)?(/bin/)?((ba)?sh|python3?|node|sleep \w+|tail -[fF] /dev/null)'?$`)
	sleepSyntax = lazyRegexp(`^sleep \d+$`)
)

// A launch is how the sandboxes of a built template begin.
type launch struct {
	// User and Dir are the defaults of commands and files. With no Dir, that is the user's home.
	User  string `json:"user,omitempty"`
	Dir   string `json:"dir,omitempty"`
	Start string `json:"start,omitempty"`
	Ready string `json:"ready,omitempty"`
}

func loginShell(script string) []string { return []string{"/bin/bash", "-l", "-c", script} }

// run starts the start command, which goes on, and waits until the ready command succeeds.
// In a privileged sandbox it first does the same for Docker, if the image has that.
func (l launch) run(ctx context.Context, guest interact.Client, privileged bool, output io.Writer) error {
	if privileged {
		if err := (launch{Start: startDocker, Ready: dockerReady}).run(ctx, guest, false, output); err != nil {
			return fmt.Errorf("start Docker: %w", err)
		}
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	stdio := process.IO{Stdout: output, Stderr: output}
	if l.Start != "" {
		started, err := guest.Start(ctx, interact.Command{Argv: loginShell(l.Start), User: l.User, Dir: l.Dir})
		if err != nil {
			return fmt.Errorf("the start command: %w", err)
		}
		go func() {
			if exit, err := started.Wait(stdio); err == nil && exit.Code != 0 {
				fail(fmt.Errorf("the start command exited with status %d", exit.Code))
			}
		}()
	}
	if l.Ready == "" {
		return nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, readyTimeout, fmt.Errorf("the ready command has not succeeded in %s", readyTimeout))
	defer cancel()
	for pause := readyInterval / 32; ; pause = min(2*pause, readyInterval) {
		exit, err := guest.Run(ctx, interact.Command{Argv: loginShell(l.Ready), User: l.User, Dir: l.Dir}, stdio)
		if err != nil || exit.Code == 0 {
			return cmp.Or(context.Cause(ctx), err)
		}
		if !sleep(ctx, nil, pause) {
			return context.Cause(ctx)
		}
	}
}

// launchBuilt begins a sandbox that descends from a built template, unless its processes came with
// its memory, and notes its defaults in opts. It does nothing to any other.
func launchBuilt(ctx context.Context, handle *client.Sandbox, d control.Description, opts *options) error {
	info, ok := readBuiltInfo(d.ImageLabels)
	if !ok {
		return nil
	}
	if d.Plan.User != rootUser { // the operator's choice, who can act as no other
		info.User = ""
	}
	opts.User, opts.Dir = info.User, info.Dir
	if d.Restored {
		return nil
	}
	guest, err := handle.Guest(ctx)
	if err != nil {
		return err
	}
	return info.run(ctx, guest, d.Plan.Privileged && d.Plan.User == rootUser, io.Discard)
}

func (l launch) hasCommands() bool { return strings.TrimSpace(l.Start+l.Ready) != "" }

// defaultUser returns whom a sandbox's commands and files are for if a request names nobody.
// It is empty for the task's own user.
func (s *Server) defaultUser(key *apikey.Key, box *sandbox) string {
	name := box.Template
	if snap, ok := parseSnapshotID(name); ok {
		name = snap.template
	}
	template, _ := s.template(key, name)
	return cmp.Or(box.User, template.DefaultUser)
}
