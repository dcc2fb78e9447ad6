package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The limits of one key's builds.
const (
	maxRunningBuilds = 4
	// maxOpenBuilds counts those that are registered, queued or running.
	maxOpenBuilds = 100
	// maxEndedBuilds is how many ended ones keep their logs.
	maxEndedBuilds = 100
	// startWithin is how long a registered build may take to upload its files.
	startWithin  = time.Hour
	maxBuildTags = 20
)

// These bound a built template unless the operator gives --cpus and --memory.
const (
	maxBuiltCPUs   = 4
	maxBuiltMemory = 8 * plan.GiB
)

var (
	builtNameSyntax = lazyRegexp(`^[a-z0-9][a-z0-9_-]{0,127}$`)
	tagSyntax       = lazyRegexp(`^[\w][\w.-]{0,127}$`)
	buildIDSyntax   = lazyRegexp(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)
)

// A templateBuild is a build that this server has been asked for. Only its result is stored.
type templateBuild struct {
	id, name  string
	tags      []string
	size      size
	createdAt time.Time
	done      chan struct{} // closed when it ends
	buildLog
}

// A buildList holds one key's builds, oldest first.
type buildList struct {
	mu      sync.Mutex
	all     []*templateBuild
	latest  map[string]*templateBuild // by name, the last to be started of those that have not ended
	running chan struct{}             // a token for each
}

func (l *buildList) filter(wanted func(*templateBuild) bool) []*templateBuild {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.all), func(b *templateBuild) bool { return !wanted(b) })
}

func (l *buildList) has(name string) bool {
	return len(l.filter(func(b *templateBuild) bool { return b.name == name && b.isOpen() })) > 0
}

// add also forgets the builds that were never started, and the oldest that have ended.
func (l *buildList) add(b *templateBuild) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var kept []*templateBuild
	open, ended := 0, 0
	for _, old := range slices.Backward(l.all) {
		switch {
		case old.status() == statusWaiting && time.Since(old.createdAt) > startWithin, !old.isOpen() && ended == maxEndedBuilds:
			continue
		case old.isOpen():
			open++
		default:
			ended++
		}
		kept = append(kept, old)
	}
	slices.Reverse(kept)
	l.all = kept
	if open >= maxOpenBuilds {
		return errorf(http.StatusTooManyRequests, "this key has reached the maximum number of concurrent template builds, which is %d", maxOpenBuilds)
	}
	l.all = append(l.all, b)
	return nil
}

// queue puts a build behind any other of its template, whose cache it can then use on the same
// node. It returns what waits for the build's turn, and what ends that.
func (l *buildList) queue(b *templateBuild) (await func(context.Context) error, leave func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before, hasToken := l.latest[b.name], false
	l.latest[b.name] = b
	await = func(ctx context.Context) error {
		if before != nil {
			b.say("waiting for an earlier build of this template")
			<-before.done // which has the same context
		}
		select {
		case l.running <- struct{}{}:
			hasToken = true
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return await, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.latest[b.name] == b {
			delete(l.latest, b.name)
		}
		if hasToken {
			<-l.running
		}
		close(b.done)
	}
}

func checkTags(tags []string) error {
	if len(tags) > maxBuildTags {
		return invalid("a request has at most %d tags", maxBuildTags)
	}
	for _, tag := range tags {
		if !tagSyntax().MatchString(tag) || buildIDSyntax().MatchString(tag) {
			return invalid("%.200q is not a tag: use up to 128 letters, digits, dots, - and _, and not a build's ID", tag)
		}
	}
	return nil
}

// chooseSize fills in a size, and holds it to the operator's.
func (s *Server) chooseSize(z size) (size, error) {
	mostCPUs, mostMemory := int32(max(1, cmp.Or(s.Base.CPUs, maxBuiltCPUs))), int32(cmp.Or(s.Base.Memory, maxBuiltMemory)/plan.MiB)
	z.CPUs, z.MemoryMB = cmp.Or(z.CPUs, min(2, mostCPUs)), cmp.Or(z.MemoryMB, min(1024, mostMemory)) // E2B's defaults
	if z.CPUs < 0 || z.CPUs > mostCPUs || z.MemoryMB < 0 || z.MemoryMB > mostMemory {
		return z, invalid("a template can have at most a cpuCount of %d and a memoryMB of %d; the operator sets those with --cpus and --memory", mostCPUs, mostMemory)
	}
	return z, nil
}

func (s *Server) registerBuild(c *call) error {
	var req struct {
		Name  string   `json:"name"`
		Alias string   `json:"alias"`
		Tags  []string `json:"tags"`
		size
	}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	name, tag, tagged := strings.Cut(cmp.Or(req.Name, req.Alias), ":")
	if tagged || len(req.Tags) == 0 {
		req.Tags = append(req.Tags, map[bool]string{true: tag, false: defaultTag}[tagged])
	}
	if !builtNameSyntax().MatchString(name) {
		return invalid("%.200q cannot name a template: use up to 128 lower-case letters, digits, - and _", name)
	}
	if _, isOperators := s.template(c.key, name); isOperators {
		return errorf(http.StatusForbidden, "%s is one of the operator's templates: choose another name", name)
	}
	b := &templateBuild{id: uuid.NewString(), name: name, tags: slices.Compact(slices.Sorted(slices.Values(req.Tags))), createdAt: time.Now().UTC(), done: make(chan struct{})}
	var err error
	b.size, err = s.chooseSize(req.size)
	if err != nil {
		return err
	}
	if err := checkTags(b.tags); err != nil {
		return err
	}
	if err := s.checkRoomForTags(c.Context(), c.key, name, b.tags); err != nil {
		return err
	}
	if err := s.accounts[c.key.Name].builds.add(b); err != nil {
		return err
	}
	return c.reply(http.StatusAccepted, map[string]any{
		"templateID": templateID(c.key, name), "buildID": b.id, "public": false, "names": []string{name}, "aliases": []string{name}, "tags": b.tags,
	})
}

// checkRoomForTags holds a key's tags, each of which is a snapshot, to its max_snapshots.
func (s *Server) checkRoomForTags(ctx context.Context, key *apikey.Key, name string, tags []string) error {
	others := s.builtTags(ctx, key, func(t builtTag) bool { return t.Name != name || !slices.Contains(tags, t.Tag) })
	if len(others)+len(tags) > key.MaxSnapshots {
		return errorf(http.StatusTooManyRequests, "this key may have %d tags of built templates: delete some, or have the operator raise its max_snapshots", key.MaxSnapshots)
	}
	return nil
}

var errNoBuild = errorf(http.StatusNotFound, "the build was not found: this key has none of that ID on this server")

func (s *Server) findBuild(c *call) (*templateBuild, error) {
	found := s.accounts[c.key.Name].builds.filter(func(b *templateBuild) bool { return b.id == c.PathValue("build") })
	if len(found) == 0 {
		return nil, errNoBuild
	}
	return found[0], nil
}

func (s *Server) startBuild(c *call) error {
	b, err := s.findBuild(c)
	if err != nil {
		return err
	}
	var r recipe
	if err := decode(c.body, &r); err != nil {
		return err
	}
	if err := r.check(); err != nil {
		return err
	}
	a := s.accounts[c.key.Name]
	releaseFiles, err := a.uploads.claim(r.Steps)
	if err != nil {
		return err
	}
	if !s.shutdown.TryRLock() {
		releaseFiles()
		return errShuttingDown
	}
	if !b.begin() {
		s.shutdown.RUnlock()
		releaseFiles()
		return errorf(http.StatusConflict, "the build has been started already")
	}
	await, leave := a.builds.queue(b)
	go func() {
		defer s.shutdown.RUnlock()
		defer leave()
		defer releaseFiles()
		err := await(s.building)
		if err == nil {
			err = s.runBuild(s.building, c.key, b, r)
		}
		b.end(err)
		s.Log.Info("built", "template", b.name, "key", c.key.Name, "build", b.id, "error", err)
	}()
	return c.reply(http.StatusAccepted, nil)
}

// newBuilder returns a builder whose cache is the key's own.
func (s *Server) newBuilder(key *apikey.Key, z size, o build.Options) *build.Builder {
	o.Request, o.Owner = s.builtRequest(z), "key:"+key.Name
	o.Request.Namespace = key.Namespace
	o.Labels = build.Merged(o.Labels, map[string]string{"build.key": key.Name})
	return build.New(s.Client, o)
}

func (s *Server) runBuild(ctx context.Context, key *apikey.Key, b *templateBuild, r recipe) error {
	b.enter(stepBase)
	base, node, parent, err := s.baseOf(ctx, key, r)
	if err != nil {
		return err
	}
	if earlier := s.tagsOf(ctx, key, b.name); node == "" && len(earlier) > 0 { // whose node has the cache
		node = earlier[0].image.Node
	}
	labels := map[string]string{"build.template": b.name, "build.id": b.id}
	d := &draft{builder: s.newBuilder(key, b.size, build.Options{Node: node, Subject: r.subject(), Labels: labels, Say: b.say, Output: b}), launch: parent}
	defer d.builder.Close()

	d.builder.NoCache = r.Force
	d.builder.Announce(fmt.Sprintf("FROM %.200s", r.FromImage+r.FromTemplate))
	d.files, err = d.builder.From(ctx, base)
	if err != nil {
		return err
	}
	d.config = d.files.Config
	if t, ok := s.template(key, r.FromTemplate); ok && !isRoot(cmp.Or(t.Request.User, d.config.User)) {
		return fmt.Errorf("the operator's template %s cannot be built on, since it is confined to a user: it needs a default_user", t.Name)
	}
	if err := d.ensureAccount(ctx, templateUser); err != nil {
		return err
	}
	for i, step := range r.Steps {
		b.enter(strconv.Itoa(i + 1))
		d.builder.NoCache = d.builder.NoCache || step.Force
		d.builder.Announce(fmt.Sprintf("[%d/%d] %s %.100s", i+1, len(r.Steps), step.Type, strings.Join(strings.Fields(step.describe()), " ")))
		if err := d.apply(ctx, step); err != nil {
			return err
		}
	}
	b.enter(stepFinalize)
	if r.StartCmd+r.ReadyCmd != "" {
		d.Start, d.Ready = r.StartCmd, r.ReadyCmd
	}
	if idleSyntax().MatchString(d.Start) && sleepSyntax().MatchString(d.Ready) {
		d.Ready = ""
	}
	d.config.User, d.config.WorkingDir = d.User, d.Dir
	return s.finalize(ctx, key, b, d)
}

// describe leaves out the values of variables, since a step's title is in its record.
func (s recipeStep) describe() string {
	if s.Type == "ENV" {
		return s.Args[0]
	}
	return strings.Join(s.Args, " ")
}

// isRoot takes a user as an image names it, with or without a group.
func isRoot(user string) bool {
	name, _, _ := strings.Cut(user, ":")
	return name == "" || name == "root" || name == rootUser
}

// baseOf returns what a recipe starts from, the node that has it if only one does, and how that is launched.
func (s *Server) baseOf(ctx context.Context, key *apikey.Key, r recipe) (base build.Base, node string, l launch, err error) {
	l.User = templateUser
	if r.FromImage != "" {
		return build.Base{Image: r.FromImage, Foreign: true}, "", l, nil
	}
	if t, ok := s.findBuilt(ctx, key, r.FromTemplate); ok {
		return build.Base{Snapshot: t.image.Name}, t.image.Node, t.launch, nil
	}
	t, ok := s.template(key, r.FromTemplate)
	if !ok {
		return base, "", l, errNoTag(r.FromTemplate)
	}
	// A build is root, and gets only the template's image: never its hosts, credentials or files.
	switch spec := t.Request.Spec; {
	case spec.Setup != nil:
		return base, "", l, fmt.Errorf("the operator's template %s cannot be built on, since it has a set-up", t.Name)
	case spec.Snapshot != "" && t.Request.User == "":
		return base, "", l, fmt.Errorf("the operator's template %s cannot be built on, since its snapshot may be confined to a user: it needs a default_user", t.Name)
	}
	l.User, l.Dir = cmp.Or(t.DefaultUser, l.User), t.Request.Spec.WorkDir
	return build.Base{Image: t.Request.Spec.Image, Snapshot: t.Request.Spec.Snapshot}, "", l, nil
}

// finalize gives the build's tags to its result. A template with a start or a ready command, or that
// may have Docker, is first launched, unless an earlier build has done that with the same result.
func (s *Server) finalize(ctx context.Context, key *apikey.Key, b *templateBuild, d *draft) error {
	if err := s.checkRoomForTags(ctx, key, b.name, b.tags); err != nil {
		return err
	}
	info := builtInfo{Name: b.name, Builds: []string{b.id}, size: b.size, launch: d.launch}
	source, needsLaunch := d.files, d.hasCommands() || s.Base.Spec.Privileged
	for _, t := range s.tagsOf(ctx, key, b.name) {
		isSame := t.image.ID == d.files.ID && t.image.Node == d.builder.Node() && reflect.DeepEqual(t.image.Config, t.labelled(d.config))
		if isSame && t.size == info.size && t.launch == info.launch && !d.builder.NoCache {
			source, needsLaunch = t.image.Image, false
			info.Builds = append(info.Builds, t.Builds[:min(len(t.Builds), maxBuildIDs-1)]...)
			break
		}
	}
	for _, info.Tag = range b.tags {
		name, config := imageName(key, b.name, info.Tag), info.labelled(d.config)
		var img client.Image
		var err error
		if needsLaunch {
			d.builder.Announce("the start and ready commands")
			img, err = d.builder.TagRunning(ctx, source, config, name, func(guest interact.Client) error {
				return d.launch.run(ctx, guest, s.Base.Spec.Privileged, b)
			})
		} else {
			img, err = d.builder.Tag(ctx, source, config, name)
		}
		if err != nil {
			return err
		}
		s.replaceTag(ctx, key, builtTag{info, img})
		source, needsLaunch = img.Image, false
	}
	return nil
}

// replaceTag notes a tag that has been saved, and removes its image from any node that it has moved away from.
func (s *Server) replaceTag(ctx context.Context, key *apikey.Key, t builtTag) {
	moved := s.builtTags(ctx, key, func(old builtTag) bool { return old.image.Name == t.image.Name && old.image.Node != t.image.Node })
	for _, old := range moved {
		if err := s.removeTag(ctx, key, old); err != nil && !errors.Is(err, context.Canceled) {
			s.Log.Warn("a template's earlier image cannot be removed", "template", t.Name, "node", old.image.Node, "error", err)
		}
	}
	s.accounts[key.Name].catalog.note(t.image.Name, t)
}
