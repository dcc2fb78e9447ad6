package e2b

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/app/build"
	"github.com/paddock-sandbox/paddock/internal/app/e2b/envd"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// withTags is for the routes of one built template, which get its tags, newest first.
func (s *Server) withTags(handle func(*call, []builtTag) error) func(*call) error {
	return func(c *call) error {
		tags := s.tagsOf(c.Context(), c.key, c.PathValue("id"))
		if len(tags) == 0 {
			return errNoTag(c.PathValue("id"))
		}
		return handle(c, tags)
	}
}

// templatePart serves the routes below a template. As patterns of their own, they would
// conflict with that of an alias.
func (s *Server) templatePart(c *call) error {
	switch c.PathValue("part") {
	case "tags":
		return s.withTags(listTags)(c)
	case "builds":
		return s.withTags(listBuilds)(c)
	}
	return unsupported("Paddock's manual lists the routes that are")(c)
}

func listTags(c *call, tags []builtTag) error {
	var listed []map[string]any
	for _, t := range tags {
		listed = append(listed, map[string]any{"tag": t.Tag, "buildID": t.Builds[0], "createdAt": t.image.CreatedAt})
	}
	return c.reply(http.StatusOK, listed)
}

// A buildInfo describes a build whose result has a tag.
type buildInfo struct {
	BuildID     string    `json:"buildID"`
	Status      string    `json:"status"`
	CreatedAt   time.Time `json:"createdAt"`
	UpdatedAt   time.Time `json:"updatedAt"`
	DiskSizeMB  plan.Size `json:"diskSizeMB"`
	EnvdVersion string    `json:"envdVersion"`
	Tags        []string  `json:"tags"`
	size
}

// buildsOf keeps the order of the tags.
func buildsOf(tags []builtTag) (builds []buildInfo) {
	for _, t := range tags {
		if i := slices.IndexFunc(builds, func(b buildInfo) bool { return b.BuildID == t.Builds[0] }); i >= 0 {
			builds[i].Tags = append(builds[i].Tags, t.Tag)
			continue
		}
		at := t.image.CreatedAt
		builds = append(builds, buildInfo{t.Builds[0], statusReady, at, at, t.image.Size / plan.MiB, envd.Version, []string{t.Tag}, t.size})
	}
	return builds
}

func listBuilds(c *call, tags []builtTag) error {
	query := c.URL.Query()
	lacks := func(filter string, values ...string) bool {
		wanted := strings.Split(strings.Join(query[filter], ","), ",")
		return query.Get(filter) != "" && !slices.ContainsFunc(values, func(value string) bool { return slices.Contains(wanted, value) })
	}
	builds := slices.DeleteFunc(buildsOf(tags), func(b buildInfo) bool { return lacks("statuses", b.Status) || lacks("tags", b.Tags...) })
	return replyPage(c, builds, func(b buildInfo) (time.Time, string) { return b.CreatedAt, b.BuildID })
}

// A templateInfo describes a built template, by its default build or else its latest.
type templateInfo struct {
	buildInfo
	TemplateID   string      `json:"templateID"`
	Names        []string    `json:"names"`
	Aliases      []string    `json:"aliases"`
	BuildCount   int         `json:"buildCount"`
	BuildStatus  string      `json:"buildStatus"`
	Builds       []buildInfo `json:"builds"`
	DefaultBuild *buildInfo  `json:"defaultBuild,omitempty"`

	// The SDKs need these, which Paddock does not keep.
	Public        bool `json:"public"`
	IsDefault     bool `json:"isDefault"`
	CreatedBy     any  `json:"createdBy"`
	LastSpawnedAt any  `json:"lastSpawnedAt"`
	SpawnCount    int  `json:"spawnCount"`
}

func describeTemplate(key *apikey.Key, tags []builtTag) templateInfo {
	builds, names := buildsOf(tags), []string{tags[0].Name}
	info := templateInfo{
		buildInfo: builds[0], TemplateID: templateID(key, names[0]), Names: names, Aliases: names, BuildCount: len(builds), BuildStatus: statusReady, Builds: builds,
	}
	if i := slices.IndexFunc(builds, func(b buildInfo) bool { return slices.Contains(b.Tags, defaultTag) }); i >= 0 {
		info.buildInfo, info.DefaultBuild = builds[i], &builds[i]
	}
	return info
}

func getTemplate(c *call, tags []builtTag) error {
	return c.reply(http.StatusOK, describeTemplate(c.key, tags))
}

func (s *Server) listTemplates(c *call) error {
	byName := map[string][]builtTag{}
	for _, t := range s.builtTags(c.Context(), c.key, func(builtTag) bool { return true }) {
		byName[t.Name] = append(byName[t.Name], t)
	}
	var all []templateInfo
	for _, tags := range byName {
		all = append(all, describeTemplate(c.key, tags))
	}
	return replyPage(c, all, func(t templateInfo) (time.Time, string) { return t.CreatedAt, t.TemplateID })
}

func (s *Server) assignTags(c *call) error {
	var req struct {
		Target string   `json:"target"`
		Tags   []string `json:"tags"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	if err := checkTags(req.Tags); err != nil {
		return err
	}
	t, ok := s.findBuilt(c.Context(), c.key, req.Target)
	if !ok {
		return errNoTag(req.Target)
	}
	if err := s.checkRoomForTags(c.Context(), c.key, t.Name, req.Tags); err != nil {
		return err
	}
	if err := s.reserve(c.Context(), c.key, 1); err != nil {
		return err
	}
	defer s.endReservation(c.key, nil)
	builder := s.newBuilder(c.key, t.size, build.Options{Node: t.image.Node})
	defer builder.Close()
	for _, t.Tag = range req.Tags {
		img, err := builder.Tag(c.Context(), t.image.Image, t.labelled(t.image.Config), imageName(c.key, t.Name, t.Tag))
		if err != nil {
			return err
		}
		s.replaceTag(c.Context(), c.key, builtTag{t.builtInfo, img})
	}
	return c.reply(http.StatusCreated, map[string]any{"tags": append([]string{}, req.Tags...), "buildID": t.Builds[0]})
}

func (s *Server) deleteTags(c *call) error {
	var req struct {
		Name string   `json:"name"`
		Tags []string `json:"tags"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	tags := s.tagsOf(c.Context(), c.key, req.Name)
	if len(tags) == 0 {
		return errNoTag(req.Name)
	}
	return s.removeTags(c, slices.DeleteFunc(tags, func(t builtTag) bool { return !slices.Contains(req.Tags, t.Tag) }))
}

// deleteTemplate deletes a built template, or else a snapshot.
func (s *Server) deleteTemplate(c *call) error {
	if tags := s.tagsOf(c.Context(), c.key, c.PathValue("id")); len(tags) > 0 {
		return s.removeTags(c, tags)
	}
	return s.deleteSnapshot(c)
}

func (s *Server) removeTags(c *call, tags []builtTag) error {
	for _, t := range tags {
		if err := s.removeTag(c.Context(), c.key, t); err != nil {
			return err
		}
	}
	return c.reply(http.StatusNoContent, nil)
}

func (s *Server) removeTag(ctx context.Context, key *apikey.Key, t builtTag) error {
	request := s.Base
	request.Namespace = key.Namespace
	if err := build.Remove(ctx, s.Client, request, t.image); err != nil && !errors.Is(err, wire.NotFound) {
		return err
	}
	s.accounts[key.Name].catalog.note(t.image.Name, builtTag{})
	return nil
}
