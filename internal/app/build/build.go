// Package build makes images in sandboxes, on this machine or on one node of a cluster.
//
// Each step that changes files runs in a sandbox of its own, under the policy, and the node keeps
// its result as a snapshot. The name of that is a digest of all that the step depends on, so the
// node's store is the cache. Package dockerfile and E2B's templates are written in these steps.
package build

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// DefaultPath is the PATH of an image that sets none.
const DefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Options describe a build.
type Options struct {
	// Request gives every step its namespace, isolation, limits and audit. Commands also get its hosts,
	// credentials and variables. The rest of it, such as an image or a workspace, is not used.
	Request policy.Request
	// Owner divides a namespace's cache. Builds share steps only if they have the same one.
	Owner string
	// Node is the ID of the Nomad node to build on. If it is empty, Nomad chooses.
	Node string
	// Subject says what is built. Builds with the same one and the same Owner go to one node, unless
	// they are given a Node. It decides nothing else, so it need not be exact.
	Subject []string
	// Batch is a budget that the steps draw on.
	Batch plan.BatchClaim
	// Resolved, unless it is nil, is told what each base stood for: the digest of an image, or the ID of a built one.
	Resolved func(ref, digest string)
	// Labels are given to each sandbox.
	Labels map[string]string
	// Say is given a line about each step, and Output what commands print. Either may be nil.
	Say    func(string)
	Output io.Writer
}

// A Builder is one build. It uses one sandbox at a time, and is not safe for concurrent use.
type Builder struct {
	// NoCache runs steps again, and replaces what the cache has of them.
	NoCache bool

	client  *client.Client
	options Options
	network []any        // what the policy lets commands reach, as of the latest base
	step    string       // the title of the step in progress
	box     *stepSandbox // the latest, through which the node's store is reached
	hasRun  bool         // so that its node has steps which no other has
}

// New returns a builder, which the caller closes.
func New(c *client.Client, o Options) *Builder {
	o.Output = cmp.Or(o.Output, io.Discard)
	return &Builder{client: c, options: o}
}

// Node returns the ID of the Nomad node that the build is on, once it has begun.
func (b *Builder) Node() string { return b.options.Node }

// Announce says that a step begins, and names it in the labels of its sandboxes.
func (b *Builder) Announce(title string) {
	b.step = title
	b.say("%s", title)
}

func (b *Builder) say(format string, args ...any) {
	if b.options.Say != nil {
		b.options.Say(fmt.Sprintf(format, args...))
	}
}

// A Base is what a build starts from: an image's reference, or else a snapshot's name.
type Base struct {
	Image, Snapshot string
	// Foreign says that the operator did not choose it: see [policy.Request].
	Foreign bool
}

// From returns the files and the configuration of a base, as they are now. That always has a PATH.
// It also has the policy judge the build's network, since a step that is cached asks it nothing.
func (b *Builder) From(ctx context.Context, base Base) (control.Image, error) {
	request, asked := b.request(base.Snapshot), b.options.Request.Spec
	request.Spec.Image, request.ForeignImage = base.Image, base.Foreign
	request.Spec.Egress, request.Spec.Credentials = asked.Egress, asked.Credentials
	if err := b.start(ctx, request); err != nil {
		return control.Image{}, err
	}
	d, err := b.box.Describe(ctx)
	if err != nil {
		return control.Image{}, err
	}
	b.network = []any{d.Plan.Egress}
	for _, c := range d.Plan.Credentials {
		b.network = append(b.network, c.Name, c.Injections, c.Rules, c.Variables())
	}
	img, err := b.box.SaveImage(ctx, control.SaveImageRequest{})
	if err == nil && b.options.Resolved != nil {
		digest := d.ImageDigest
		if d.Plan.Storage.Snapshot != "" {
			digest = img.ID
		}
		b.options.Resolved(cmp.Or(base.Image, base.Snapshot), digest)
	}
	if Env(img.Config.Env)["PATH"] == "" {
		img.Config.Env = WithVariable(img.Config.Env, "PATH", DefaultPath)
	}
	return img, err
}

// Tag gives the result of a step or a build the name of a built image, from [plan.ImageSnapshot].
// It replaces any image of that name.
func (b *Builder) Tag(ctx context.Context, files control.Image, config control.ImageConfig, name string) (client.Image, error) {
	if err := b.reachStore(ctx); err != nil {
		return client.Image{}, err
	}
	img, err := b.box.SaveImage(ctx, control.SaveImageRequest{Name: name, From: files.Name, Config: &config})
	return client.Image{Image: img, Node: b.options.Node}, err
}

// Remove removes a built image from its node. Sandboxes that started from it go on.
func Remove(ctx context.Context, c *client.Client, request policy.Request, img client.Image) error {
	if store := c.SnapshotStore(); store != nil {
		return store.RemoveSnapshot(ctx, request.StorageNamespace(), img.Name)
	}
	request.Spec.Isolation = cmp.Or(request.Spec.Isolation, string(img.Isolation))
	b := New(c, Options{Request: request, Node: img.Node})
	defer b.Close()
	if err := b.reachStore(ctx); err != nil {
		return err
	}
	return b.box.RemoveSnapshot(ctx, img.Name)
}

// A step is a change of an image's files.
type step struct {
	// facts are all that its result depends on, besides the files that it starts with.
	facts   any
	request policy.Request
	inputs  []input
	scratch []string
	// mount, unless it is nil, is called before run. The result has none of what it writes.
	mount func(interact.Client) error
	run   func(interact.Client) error
}

// apply returns the result of a step, from the cache if it can. Of the builds on a node that want
// the same step at once, one runs it and the others wait.
func (b *Builder) apply(ctx context.Context, on control.Image, s step) (control.Image, error) {
	key, err := json.Marshal([]any{b.options.Owner, b.options.Request.Operator && b.options.Node == "", on.ID, s.facts})
	if err != nil {
		return control.Image{}, err
	}
	name := fmt.Sprintf("%s%.20x", plan.StepPrefix, sha256.Sum256(key))
	if img, err := b.cached(ctx, name); !errors.Is(err, wire.NotFound) {
		return img, err
	}
	defer discardStages(s.inputs)
	if err := b.fetchStages(ctx, s.inputs); err != nil {
		return control.Image{}, err
	}
	if err := b.start(ctx, s.request); err != nil {
		return control.Image{}, err
	}
	lock, err := b.box.LockImage(ctx, name)
	if err != nil {
		return control.Image{}, err
	}
	defer lock.Close()
	if img, err := b.cached(ctx, name); !errors.Is(err, wire.NotFound) {
		return img, err
	}

	guest, err := b.use(ctx)
	if err == nil && s.mount != nil {
		err = s.mount(guest)
	}
	if err == nil {
		err = guest.BeginStep(ctx, interact.Step{Scratch: s.scratch})
	}
	if err == nil {
		err = b.checkBudget(ctx, s.run(guest))
	}
	if err != nil {
		return control.Image{}, b.explain(ctx, err)
	}
	return b.box.SaveImage(ctx, control.SaveImageRequest{Name: name, Changes: true})
}

// cached fails with [wire.NotFound] if the step has to run.
func (b *Builder) cached(ctx context.Context, name string) (control.Image, error) {
	if b.NoCache {
		return control.Image{}, wire.NotFound
	}
	if err := b.reachStore(ctx); err != nil {
		return control.Image{}, err
	}
	img, err := b.box.FindImage(ctx, name)
	if err == nil {
		b.say("cached")
	}
	return img, err
}

// Env returns a list of NAME=VALUE as a map.
func Env(list []string) map[string]string {
	env := map[string]string{}
	for _, variable := range list {
		if name, value, ok := strings.Cut(variable, "="); ok {
			env[name] = value
		}
	}
	return env
}

// WithVariable returns a copy of a list of NAME=VALUE in which a variable has a value.
func WithVariable(list []string, name, value string) []string {
	list = slices.Clone(list)
	if i := slices.IndexFunc(list, func(variable string) bool { return strings.HasPrefix(variable, name+"=") }); i >= 0 {
		list[i] = name + "=" + value
		return list
	}
	return append(list, name+"="+value)
}

// Merged returns a new map with the entries of all. The last with a key decides its value.
func Merged(all ...map[string]string) map[string]string {
	merged := map[string]string{}
	for _, m := range all {
		maps.Copy(merged, m)
	}
	return merged
}
