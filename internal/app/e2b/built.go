package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// labelBuilt is the label of an image that holds its [builtInfo]. Snapshots of its sandboxes have it too.
	labelBuilt = "dev.paddock.e2b"
	defaultTag = "default"
	// maxBuildIDs is how many of the builds that gave one result a tag remembers.
	maxBuildIDs = 200
)

// builtInfo is what makes a built image one tag of a key's template. It is stored, for later
// releases to read: fields may be added, but never changed.
type builtInfo struct {
	Name string `json:"name"`
	Tag  string `json:"tag"`
	// Builds are the IDs of the builds that gave this result, the latest first.
	Builds []string `json:"builds"`
	size
	launch
}

// A size is what each sandbox of a built template gets.
type size struct {
	CPUs     int32 `json:"cpuCount"`
	MemoryMB int32 `json:"memoryMB"`
}

// A builtTag is a tag of a template that a key has built.
type builtTag struct {
	builtInfo
	image client.Image
}

func readBuiltInfo(labels map[string]string) (info builtInfo, ok bool) {
	err := json.Unmarshal([]byte(labels[labelBuilt]), &info)
	return info, err == nil && len(info.Builds) > 0
}

// labelled returns an image's configuration with the information in it.
func (i builtInfo) labelled(config control.ImageConfig) control.ImageConfig {
	text, _ := json.Marshal(i) // nothing in it can fail
	config.Labels = maps.Collect(maps.All(config.Labels))
	config.Labels[labelBuilt] = string(text)
	return config
}

// A catalog caches the templates that one key has built. The nodes' stores hold them.
type catalog struct {
	mu       sync.Mutex
	tags     map[string]builtTag // by the name of the image
	loadedAt time.Time
}

func imagePrefix(key *apikey.Key) string { return plan.ImagePrefix + "e2b." + ownerTag(key) + "." }

func imageName(key *apikey.Key, name, tag string) string {
	return imagePrefix(key) + digest([]byte(name + ":" + tag))[:24]
}

func templateID(key *apikey.Key, name string) string {
	return digest([]byte(key.Name + ":" + name))[:client.NameLength]
}

// builtTags returns those of a key's tags that are wanted, newest first. It asks the nodes again
// soon if there is none, since another server may have built one.
func (s *Server) builtTags(ctx context.Context, key *apikey.Key, wanted func(builtTag) bool) []builtTag {
	c := &s.accounts[key.Name].catalog
	c.mu.Lock()
	defer c.mu.Unlock()
	matching := func() []builtTag {
		found := slices.DeleteFunc(slices.Collect(maps.Values(c.tags)), func(t builtTag) bool { return !wanted(t) })
		slices.SortFunc(found, func(a, b builtTag) int { return b.image.CreatedAt.Compare(a.image.CreatedAt) })
		return found
	}
	found, age := matching(), time.Since(c.loadedAt)
	if age < time.Second || age < reconcileInterval && len(found) > 0 {
		return found
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), queryTimeout)
	defer cancel()
	images, err := s.Client.Images(ctx, key.Namespace)
	if err == nil || c.tags == nil { // after an error, what is not listed may still be there
		c.tags = map[string]builtTag{}
	}
	if err != nil && !errors.Is(err, client.ErrNoRecordServer) {
		s.Log.Warn("built templates cannot be listed", "key", key.Name, "error", err)
	}
	for _, img := range slices.Backward(images) {
		if info, ok := readBuiltInfo(img.Config.Labels); ok && strings.HasPrefix(img.Name, imagePrefix(key)) {
			c.tags[img.Name] = builtTag{info, img}
		}
	}
	c.loadedAt = time.Now()
	return matching()
}

// tagsOf returns the tags of the key's template that has a name or an ID, newest first.
func (s *Server) tagsOf(ctx context.Context, key *apikey.Key, nameOrID string) []builtTag {
	return s.builtTags(ctx, key, func(t builtTag) bool { return t.Name == nameOrID || templateID(key, t.Name) == nameOrID })
}

// findBuilt returns what NAME, NAME:TAG or NAME:BUILD stands for.
func (s *Server) findBuilt(ctx context.Context, key *apikey.Key, ref string) (builtTag, bool) {
	name, tag, _ := strings.Cut(ref, ":")
	tag = cmp.Or(tag, defaultTag)
	if _, isOperators := s.template(key, name); isOperators || !builtNameSyntax().MatchString(name) {
		return builtTag{}, false
	}
	found := s.builtTags(ctx, key, func(t builtTag) bool {
		return (t.Name == name || templateID(key, t.Name) == name) && (t.Tag == tag || slices.Contains(t.Builds, tag))
	})
	if len(found) == 0 {
		return builtTag{}, false
	}
	return found[0], true
}

func errNoTag(ref string) error { // Harbor knows these words
	return errorf(http.StatusNotFound, "the template %.200q does not exist: no build with that tag is ready", ref)
}

// note puts a tag in the catalog, or with no image takes the name out.
func (c *catalog) note(name string, t builtTag) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tags = maps.Collect(maps.All(c.tags))
	c.tags[name] = t
	if t.image.Name == "" {
		delete(c.tags, name)
	}
}

// A builtRef is the built template that a sandbox was created from. It is stored in its options,
// so that the sandbox can be forked and resumed once the template has changed.
type builtRef struct {
	Snapshot string `json:"snapshot"`
	Node     string `json:"node,omitempty"`
	size
	hasMemory bool
}

// chooseBuilt sets Built in options whose template is one that the key has built.
func (s *Server) chooseBuilt(ctx context.Context, key *apikey.Key, opts *options) error {
	if t, ok := s.findBuilt(ctx, key, opts.Template); ok {
		opts.Built = &builtRef{Snapshot: t.image.Name, Node: t.image.Node, size: t.size, hasMemory: t.image.HasMemory}
		return nil
	}
	// What is missing of a template must not be taken for a registry's image.
	name, tag, _ := strings.Cut(opts.Template, ":")
	if _, isOperators := s.template(key, name); isOperators || !builtNameSyntax().MatchString(name) {
		return nil
	}
	if buildIDSyntax().MatchString(tag) || s.accounts[key.Name].builds.has(name) || len(s.tagsOf(ctx, key, name)) > 0 {
		return errNoTag(opts.Template)
	}
	return nil
}

// snapshotTemplate is what a snapshot's ID has in place of a built template. No operator's can start so.
func (z size) snapshotTemplate() string { return fmt.Sprintf("_%dx%d", z.CPUs, z.MemoryMB) }

func parseSnapshotTemplate(name string) (z size, ok bool) {
	_, err := fmt.Sscanf(name, "_%dx%d", &z.CPUs, &z.MemoryMB)
	return z, err == nil
}

// builtRequest returns the request, but for its snapshot, for a sandbox of a built template. It runs
// as root, so that callers can name any user, unless the operator has chosen one.
func (s *Server) builtRequest(z size) policy.Request {
	r := s.Base
	r.Spec.Image, r.Spec.Snapshot, r.User = "", "", cmp.Or(r.User, rootUser)
	r.CPUs, r.Memory = float64(z.CPUs), plan.Size(z.MemoryMB)*plan.MiB
	return r
}

// startBuilt is takeOrStart for a built template. One whose memory this VM cannot take, as after an
// upgrade or with a volume, starts from its files and runs its start command again.
func (s *Server) startBuilt(ctx context.Context, key *apikey.Key, spec client.Spec, opts options, timeout seconds) (*sandbox, error) {
	box, err := s.takeOrStart(ctx, key, spec, opts, timeout)
	if err != nil && opts.Built.hasMemory && ctx.Err() == nil && toAPIError(err).Status != http.StatusTooManyRequests {
		spec.Spec.SnapshotDiskOnly = true
		return s.takeOrStart(ctx, key, spec, opts, timeout)
	}
	return box, err
}
