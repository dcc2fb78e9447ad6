package harbor

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/app/build/dockerfile"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// presetDir is where a task's image gets the /usr/local that a preset's set-up has left in its own.
const presetDir = "/opt/paddock-agent"

// A builtImage is built once for all the trials that want it.
type builtImage struct {
	mu    sync.Mutex
	image client.Image
}

// imageName returns the name of the snapshot of an environment's image. A changed task replaces its earlier image.
func (b *Backend) imageName(t *task, e environment, forAgent bool) string {
	facts := []any{t.dir, e.dir, e.image, b.Bases}
	if e.compose {
		facts = []any{b.DockerImage}
	}
	if preset := b.Agent.Preset.Request.Spec; forAgent && preset.Setup != nil {
		facts = append(facts, preset.Image, preset.Setup)
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", facts))
	name, _ := plan.ImageSnapshot(fmt.Sprintf("harbor-%x", sum[:8])) // which is valid
	return name
}

// image returns an environment's image, and a function after which it is built again, perhaps on another node.
func (b *Backend) image(ctx context.Context, t *task, e environment, forAgent bool) (_ client.Image, forget func(), err error) {
	name := b.imageName(t, e, forAgent)
	entry, _ := b.images.LoadOrStore(name, new(builtImage))
	built, _ := entry.(*builtImage)
	built.mu.Lock()
	defer built.mu.Unlock()
	if built.image.Name == "" {
		img, err := b.build(ctx, t, e, forAgent, name)
		if err != nil {
			return client.Image{}, nil, fmt.Errorf("build %s: %w", e.dir, err)
		}
		built.image = img
	}
	return built.image, func() { b.images.CompareAndDelete(name, built) }, nil
}

func (b *Backend) build(ctx context.Context, t *task, e environment, forAgent bool, name string) (client.Image, error) {
	output, err := build.TempFile()
	if err != nil {
		return client.Image{}, err
	}
	defer output.Close()
	options := build.Options{Request: b.sized(e, e.buildTimeout), Output: output}
	img, err := b.buildEnvironment(ctx, t, e, options, b.imageName(t, e, false))
	if err == nil && forAgent && b.Agent.Preset.Request.Spec.Setup != nil {
		img, err = b.addAgent(ctx, img, output, name)
	}
	if err != nil {
		return img, withTail(err, output)
	}
	return img, nil
}

func (b *Backend) buildEnvironment(ctx context.Context, t *task, e environment, options build.Options, name string) (client.Image, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, e.buildTimeout, fmt.Errorf("it took more than the build_timeout_sec of %s", e.buildTimeout))
	defer cancel()
	base := build.Base{Image: cmp.Or(b.Bases[e.image], e.image), Foreign: b.Bases[e.image] == ""}
	if e.compose {
		base = build.Base{Image: b.DockerImage}
	}
	if base.Image == "" {
		options.Subject = []string{filepath.Base(t.dir), e.dir} // many tasks have one Dockerfile, and need not share a node
		return dockerfile.Build(ctx, b.client, dockerfile.Options{Options: options, Name: plan.BuiltImage(name), Dir: filepath.Join(t.dir, e.dir), Bases: b.Bases})
	}
	builder := build.New(b.client, options)
	defer builder.Close()
	files, err := builder.From(ctx, base)
	if err != nil {
		return client.Image{}, err
	}
	return builder.Tag(ctx, files, files.Config, name)
}

// addAgent runs the preset's set-up in the preset's own image, so that a node does that once for all
// tasks and none needs npm, and copies the result into a task's.
func (b *Backend) addAgent(ctx context.Context, img client.Image, output io.Writer, name string) (client.Image, error) {
	preset, request := b.Agent.Preset.Request, b.sized(environment{}, harborTimeout)
	request.Spec.Egress = merged(request.Spec.Egress, preset.Spec.Egress)
	if limits := preset.Spec.Limits; limits != nil {
		request.Spec.Limits.Disk = cmp.Or(limits.Disk, request.Spec.Limits.Disk)
	}
	builder := build.New(b.client, build.Options{Request: request, Node: img.Node, Output: output})
	defer builder.Close()
	files, err := builder.From(ctx, build.Base{Image: cmp.Or(b.Bases[preset.Spec.Image], preset.Spec.Image)})
	if err == nil {
		files, err = builder.Run(ctx, files, build.Command{Argv: preset.Spec.Setup, Env: build.Env(files.Config.Env)})
	}
	if err == nil {
		files, err = builder.Copy(ctx, img.Image, copyOf(files, "/usr/local", presetDir))
	}
	if err != nil {
		return client.Image{}, fmt.Errorf("install the agent: %w", err)
	}
	return builder.Tag(ctx, files, img.Config, name)
}

func copyOf(from control.Image, source, dest string) build.Copy {
	return build.Copy{Sources: []build.Source{{Tree: &build.Stage{Image: from, Title: "the agent's image"}, Pattern: source}}, Dest: dest + "/"}
}

// withTail adds to an error the end of some output, if there is any.
func withTail(err error, output *os.File) error {
	size, _ := output.Seek(0, io.SeekEnd)
	last := make([]byte, min(size, 300))
	if n, _ := output.ReadAt(last, size-int64(len(last))); n > 0 {
		return fmt.Errorf("%w; its output ends with %q", err, last)
	}
	return err
}
