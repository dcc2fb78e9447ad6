package build

import (
	"bytes"
	"cmp"
	"context"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/policy"
)

// ScriptDir is where a command finds its [Command.Script]. No image keeps what is there.
const ScriptDir = "/run/paddock/build"

// Home is the [Command.Dir] that stands for its user's home.
const Home = "~"

// A Command is a step that runs a program.
type Command struct {
	Argv []string
	// Env is the whole of the image's environment, with any build arguments.
	Env map[string]string
	// User and Dir are root's and the root if they are empty.
	User, Dir string
	// Script is a program to put in [ScriptDir], unless it is nil.
	Script *File
	Mounts []Mount
	// Offline takes away the build's hosts and credentials.
	Offline bool
}

// Run returns files as a command leaves them. The command must exit with 0.
func (b *Builder) Run(ctx context.Context, on control.Image, c Command) (control.Image, error) {
	request, network, dir := b.commandRequest(on, c.Env), b.network, cmp.Or(c.Dir, "/")
	if c.Offline {
		request.Spec.Egress, request.Spec.Credentials, network = nil, nil, nil
	}
	command := interact.Command{Argv: c.Argv, User: c.User, Dir: dir}
	if dir == Home {
		command.Dir, dir = "", "/"
	}
	if home, ok := request.Env["HOME"]; ok { // which would otherwise be the user's
		command.Env = map[string]string{"HOME": home}
	}
	s := step{request: request}
	facts := []any{c, request.Env, network, request.Spec.Credentials, request.Spec.Privileged, request.Spec.Syscalls}
	for _, m := range c.Mounts {
		in, err := newInput(ctx, m.files())
		if err != nil {
			return control.Image{}, err
		}
		s.inputs, s.scratch, facts = append(s.inputs, in), append(s.scratch, m.Target), append(facts, in.facts)
	}
	s.facts = facts
	s.mount = func(guest interact.Client) error {
		for i, m := range c.Mounts {
			if err := m.place(ctx, guest, s.inputs[i]); err != nil {
				return fmt.Errorf("mount %.200q: %w", m.Target, err)
			}
		}
		return nil
	}
	s.run = func(guest interact.Client) error {
		if err := guest.Import(ctx, interact.Destination{Path: dir + "/"}, new(bytes.Buffer)); err != nil {
			return err
		}
		if c.Script != nil {
			script := Copy{Sources: []Source{{Tree: *c.Script}}, Dest: ScriptDir + "/"}
			if err := script.send(ctx, guest, nil); err != nil {
				return err
			}
		}
		exit, err := guest.Run(ctx, command, process.IO{Stdin: new(bytes.Buffer), Stdout: b.options.Output, Stderr: b.options.Output})
		if err == nil && exit.Code != 0 {
			return fmt.Errorf("the command exited with status %d", exit.Code)
		}
		return err
	}
	return b.apply(ctx, on, s)
}

// commandRequest returns that of a sandbox with the build's network and variables.
func (b *Builder) commandRequest(on control.Image, env map[string]string) policy.Request {
	r, asked := b.request(on.Name), b.options.Request
	r.Spec.Args, r.Spec.Egress, r.Spec.Credentials, r.Env = nil, asked.Spec.Egress, asked.Spec.Credentials, Merged(env, asked.Env)
	return r
}

// TagRunning is like [Builder.Tag], but first has launch start processes in a sandbox of the
// image. Under a VM the image has them running. Its files alone are always those from before.
func (b *Builder) TagRunning(ctx context.Context, files control.Image, config control.ImageConfig, name string, launch func(interact.Client) error) (client.Image, error) {
	if err := b.start(ctx, b.commandRequest(files, Env(config.Env))); err != nil {
		return client.Image{}, err
	}
	guest, err := b.use(ctx)
	if err == nil {
		err = launch(guest)
	}
	if err != nil {
		return client.Image{}, b.explain(ctx, err)
	}
	img, err := b.box.SaveImage(ctx, control.SaveImageRequest{Name: name, Memory: true, Config: &config})
	return client.Image{Image: img, Node: b.options.Node}, err
}
