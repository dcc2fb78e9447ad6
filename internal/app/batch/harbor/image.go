package harbor

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/app/build/dockerfile"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// presetDir is where a task's image gets the /usr/local that a preset's set-up has left in its own.
const presetDir = "/opt/paddock-agent"

// A builtImage is an environment's image, with the bases that it was built from.
type builtImage struct {
	client.Image
	bases []batch.ImageUse
	// forget has it built again, perhaps on another node.
	forget func()
}

// An imageSlot has an image built once for all the trials that want it.
type imageSlot struct {
	mu    sync.Mutex
	image *builtImage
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

// image returns the image of one of the task's environments.
func (r *run) image(ctx context.Context, e environment, forAgent bool) (*builtImage, error) {
	name := r.imageName(r.task, e, forAgent)
	entry, _ := r.images.LoadOrStore(name, new(imageSlot))
	slot, _ := entry.(*imageSlot)
	slot.mu.Lock()
	defer slot.mu.Unlock()
	if slot.image == nil {
		img, err := r.build(ctx, e, forAgent, name)
		if err != nil {
			return nil, fmt.Errorf("build %s: %w", e.dir, err)
		}
		img.forget = func() { r.images.CompareAndDelete(name, slot) }
		slot.image = img
	}
	return slot.image, nil
}

func (r *run) build(ctx context.Context, e environment, forAgent bool, name string) (*builtImage, error) {
	output, err := build.TempFile()
	if err != nil {
		return nil, err
	}
	defer output.Close()
	img := new(builtImage)
	options := build.Options{Request: r.sized(e, e.buildTimeout), Batch: r.trial.Claim(), Output: output, Resolved: func(ref, digest string) {
		img.bases = append(img.bases, batch.ImageUse{Name: ref, Digest: digest})
	}}
	img.Image, err = r.buildEnvironment(ctx, r.task, e, options, r.imageName(r.task, e, false))
	if err == nil && forAgent && r.Agent.Preset.Request.Spec.Setup != nil {
		img.Image, err = r.addAgent(ctx, img.Image, options, name)
	}
	if err != nil {
		return nil, withTail(err, output)
	}
	return img, nil
}

// uses returns the image and its bases, as a batch pins them. What is made on each node is pinned node by node.
func (img *builtImage) uses(node string) []batch.ImageUse {
	uses := append(slices.Clone(img.bases), batch.ImageUse{Name: img.Ref(), Digest: img.ID})
	for i, use := range uses {
		if plan.IsBuilt(use.Name) || policy.IsLocalImage(use.Name) {
			uses[i].Name += ", on " + node
		}
	}
	return uses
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
func (b *Backend) addAgent(ctx context.Context, img client.Image, options build.Options, name string) (client.Image, error) {
	preset, request := b.Agent.Preset.Request, b.sized(environment{}, harborTimeout)
	request.Spec.Egress = merged(request.Spec.Egress, preset.Spec.Egress)
	if limits := preset.Spec.Limits; limits != nil {
		request.Spec.Limits.Disk = cmp.Or(limits.Disk, request.Spec.Limits.Disk)
	}
	options.Request, options.Node = request, img.Node
	builder := build.New(b.client, options)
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
