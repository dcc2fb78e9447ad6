// Package dockerfile builds a Dockerfile into an image, with the steps of package build.
// BuildKit's parser reads the file. What is not supported is refused before any step runs.
package dockerfile

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// platform is the only one that sandboxes have.
const platform = "linux/amd64"

// Options describe the build of a Dockerfile.
type Options struct {
	build.Options
	// Name is the result's, as NAME[:TAG].
	Name string
	// Dir is the context, from which files are copied.
	Dir string
	// File is the path of the Dockerfile. The default is Dockerfile in Dir.
	File string
	// Target names the stage to build. The default is the last.
	Target string
	// Args are the values of ARGs.
	Args map[string]string
	// Bases maps an image, as the Dockerfile writes it, to one to use in its place.
	Bases   map[string]string
	NoCache bool
}

// Build builds an image, and names it. A spec starts from it with its Ref for an image, and its Node.
// If an instruction is at fault, the error is an [*Error].
func Build(ctx context.Context, c *client.Client, o Options) (client.Image, error) {
	name, err := plan.ImageSnapshot(o.Name)
	if err != nil {
		return client.Image{}, err
	}
	r, err := open(o)
	if err != nil {
		return client.Image{}, err
	}
	defer r.context.Close()
	target := r.stages[len(r.stages)-1]
	if o.Target != "" {
		target = r.stageNamed(o.Target, len(r.stages))
		if target == nil {
			return client.Image{}, fmt.Errorf("%s has no stage named %.100q", r.name, o.Target)
		}
	}
	if o.Node == "" { // its last build has left a cache there
		o.Node = c.NodeWithImage(ctx, o.Request.StorageNamespace(), o.Name)
	}
	o.Subject = slices.Concat(o.Subject, []string{r.source, o.Target, fmt.Sprint(o.Args, o.Bases)})
	r.builder = build.New(c, o.Options)
	defer r.builder.Close()
	r.builder.NoCache = o.NoCache
	result, err := r.buildStage(ctx, target)
	if err != nil {
		return client.Image{}, err
	}
	return r.builder.Tag(ctx, result.files, result.config, name)
}

// A run is one build of a file.
type run struct {
	*file
	source  string // the file's text
	options Options
	context *build.Dir
	builder *build.Builder
	globals map[string]string // the ARGs before the first FROM
	built   map[*stage]*state
	pulled  map[string]*state // by reference
}

func open(o Options) (*run, error) {
	path := cmp.Or(o.File, filepath.Join(o.Dir, "Dockerfile"))
	text, err := readInput(o.Dir, path)
	if err != nil {
		return nil, fmt.Errorf("read the Dockerfile: %w", err)
	}
	r := &run{source: string(text), options: o, built: map[*stage]*state{}, pulled: map[string]*state{}}
	r.file, err = parse(path, text)
	if err != nil {
		return nil, err
	}
	if err := r.defineGlobals(); err != nil {
		return nil, err
	}

	text, err = readInput(o.Dir, path+".dockerignore")
	if errors.Is(err, fs.ErrNotExist) {
		text, err = readInput(o.Dir, filepath.Join(o.Dir, ".dockerignore"))
	}
	var ignore []string
	if err == nil {
		ignore, err = ignorefile.ReadAll(bytes.NewReader(text))
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read .dockerignore: %w", err)
	}
	r.context, err = build.OpenDir(o.Dir, ignore)
	return r, err
}

// readInput reads a small file. If that is in the context, which may be hostile, no link may lead out.
func readInput(dir, path string) ([]byte, error) {
	openFile := os.OpenFile
	if name, err := filepath.Rel(dir, path); err == nil && filepath.IsLocal(name) {
		root, err := os.OpenRoot(dir)
		if err != nil {
			return nil, err
		}
		defer root.Close()
		openFile = func(_ string, flags int, mode fs.FileMode) (*os.File, error) { return root.OpenFile(name, flags, mode) }
	}
	f, err := openFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, int64(maxSize)+1))
	if len(text) > int(maxSize) {
		return nil, fmt.Errorf("%s is larger than the limit of %s", path, maxSize)
	}
	return text, err
}

func (r *run) defineGlobals() error {
	system, arch, _ := strings.Cut(platform, "/")
	r.globals = map[string]string{"TARGETSTAGE": cmp.Or(r.options.Target, r.stages[len(r.stages)-1].Name, "default")}
	for _, side := range []string{"BUILD", "TARGET"} {
		maps.Copy(r.globals, map[string]string{side + "PLATFORM": platform, side + "OS": system, side + "ARCH": arch, side + "VARIANT": ""})
	}
	for _, i := range r.args {
		if err := r.define(i.parsed.(*instructions.ArgCommand), r.globals); err != nil {
			return r.errorAt(i, err)
		}
	}
	return nil
}

// define adds the variables of an ARG to those in scope.
func (r *run) define(c *instructions.ArgCommand, scope map[string]string) error {
	for _, arg := range c.Args {
		value, known := r.options.Args[arg.Key]
		switch {
		case known:
		case arg.Value != nil:
			var err error
			value, err = expand(r.lex, *arg.Value, scope)
			if err != nil {
				return err
			}
			known = true
		default:
			value, known = r.globals[arg.Key]
		}
		if known {
			scope[arg.Key] = value
		}
	}
	return nil
}

// buildStage builds a stage once, after those that it needs.
func (r *run) buildStage(ctx context.Context, s *stage) (*state, error) {
	if r.built[s] != nil {
		return r.built[s], nil
	}
	base, err := r.baseOf(ctx, s)
	if err != nil {
		return nil, r.errorAt(s.from, err)
	}
	current := base.next(s)
	triggers, err := parseTriggers(base.config.OnBuild, s.from.line)
	if err != nil {
		return nil, r.errorAt(s.from, err)
	}
	for _, i := range slices.Concat(triggers, s.body) {
		if err := r.apply(ctx, current, i); err != nil {
			return nil, r.errorAt(i, err)
		}
	}
	r.built[s] = current
	return current, nil
}

func (r *run) baseOf(ctx context.Context, s *stage) (*state, error) {
	name, nameErr := expand(r.lex, s.BaseName, r.globals)
	wanted, platformErr := expand(r.lex, s.Platform, r.globals)
	switch err := errors.Join(nameErr, platformErr); {
	case err != nil:
		return nil, err
	case !slices.Contains([]string{"", platform, "linux", "amd64", "linux/x86_64", platform + "/v1"}, wanted):
		return nil, fmt.Errorf("the platform %.100q is not supported: sandboxes are %s", wanted, platform)
	}
	if earlier := r.stageNamed(name, slices.Index(r.stages, s)); earlier != nil {
		return r.buildStage(ctx, earlier)
	}
	return r.pull(ctx, name, s.from)
}

// sourceOf returns the stage or the image that a --from names.
func (r *run) sourceOf(ctx context.Context, current *state, from string, at instruction) (*state, error) {
	if strings.Contains(from, "$") {
		return nil, errors.New("--from takes no variable: give a stage that image, with FROM")
	}
	source := r.stageNamed(from, len(r.stages))
	if index, err := strconv.Atoi(from); err == nil {
		if index < 0 || index >= len(r.stages) {
			return nil, fmt.Errorf("there is no stage %d", index)
		}
		source = r.stages[index]
	}
	if source == nil {
		return r.pull(ctx, from, at)
	}
	if slices.Index(r.stages, source) >= slices.Index(r.stages, current.stage) {
		return nil, fmt.Errorf("the stage %s must come before this one", from)
	}
	return r.buildStage(ctx, source)
}

// pull resolves an image once in a build.
func (r *run) pull(ctx context.Context, ref string, at instruction) (*state, error) {
	if r.pulled[ref] != nil {
		return r.pulled[ref], nil
	}
	// The operator has not vetted a Dockerfile, so it reads no more of the host than a job could.
	base := build.Base{Image: ref, Foreign: r.options.Request.ForeignImage || policy.IsLocalImage(strings.TrimSpace(ref))}
	if replacement, ok := r.options.Bases[ref]; ok {
		base = build.Base{Image: replacement}
	}
	r.announce(at)
	img, err := r.builder.From(ctx, base)
	if _, refused := errors.AsType[policy.Problems](err); refused && policy.IsLocalImage(base.Image) && base.Foreign {
		return nil, fmt.Errorf("%w\nto build on an image of this machine, write FROM NAME, and add --base NAME=%s", err, ref)
	}
	if err != nil {
		return nil, err
	}
	r.pulled[ref] = &state{files: img, config: img.Config, env: build.Env(img.Config.Env)}
	return r.pulled[ref], nil
}

func (r *run) announce(i instruction) {
	r.builder.Announce(fmt.Sprintf("%s:%d: %s", filepath.Base(r.name), i.line, i.text))
}
