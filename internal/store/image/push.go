package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// An Export is an image with changes, to be pushed.
type Export struct {
	Image
	// Base is the reference that the image was pulled by. The store keeps only what it made
	// of the original layers, so they must still be there, though not under that tag.
	Base string
	// Created and CreatedBy go in the history.
	Created   time.Time
	CreatedBy string
}

// Push writes an ordinary OCI image to a registry, with Docker's credentials, and returns
// its reference by digest.
func (s *Store) Push(ctx context.Context, e Export, to string) (string, error) {
	pinned, err := s.push(ctx, e, to)
	if err != nil {
		return "", fmt.Errorf("push %s: %w", to, printableError{err})
	}
	return pinned, nil
}

func (s *Store) push(ctx context.Context, e Export, to string) (string, error) {
	tag, err := name.NewTag(to, nameOptions(to)...)
	if err != nil {
		return "", fmt.Errorf("want [REGISTRY/]NAME[:TAG] in lower case: %w", err)
	}
	base, err := s.openBase(ctx, e)
	if err != nil {
		return "", fmt.Errorf("read the base image %s: %w", e.Base, err)
	}
	img, err := e.onto(base)
	if err != nil {
		return "", err
	}
	if err := remote.Write(tag, img, s.remoteOptions(ctx, tag.Context())...); err != nil {
		return "", (&pull{Store: s}).explain(err, tag.Context(), tag.Context())
	}
	digest, err := img.Digest()
	return tag.Context().Digest(digest.String()).String(), err
}

func nameOptions(ref string) []name.Option {
	if registry, _, _ := strings.Cut(ref, "/"); isLoopback(registry) {
		return []name.Option{name.Insecure}
	}
	return nil
}

func (s *Store) remoteOptions(ctx context.Context, repo name.Repository) []remote.Option {
	const longestUpload = time.Hour // a registry is silent until it has the whole of a layer
	return []remote.Option{
		remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain), remote.WithPlatform(hostPlatform), remote.WithUserAgent("paddock"),
		remote.WithTransport(safeTransport{next: s.transport(), local: isLoopback(repo.RegistryStr()), stall: longestUpload}),
	}
}

// onto returns base with the changes on top, in OCI's media types whatever base has.
func (e Export) onto(base v1.Image) (v1.Image, error) {
	config, err := base.ConfigFile()
	if err != nil {
		return nil, err
	}
	layers, err := base.Layers()
	if err != nil {
		return nil, err
	}
	config = config.DeepCopy()
	config.Created, config.Author = v1.Time{Time: e.Created}, cmp.Or(e.Config.Author, config.Author)
	configure(&config.Config, e.Config)
	config.RootFS.DiffIDs = nil
	for _, c := range e.Changes {
		layer, err := tarball.LayerFromOpener(c.open, tarball.WithMediaType(types.OCILayer))
		if err != nil {
			return nil, err
		}
		layers = append(layers, layer)
		if len(config.History) > 0 { // which must list all layers or none
			config.History = append(config.History, v1.History{Created: config.Created, CreatedBy: e.CreatedBy})
		}
	}

	additions := make([]mutate.Addendum, len(layers))
	for i, layer := range layers {
		diffID, err1 := layer.DiffID()
		mediaType, err2 := layer.MediaType()
		if err := errors.Join(err1, err2); err != nil {
			return nil, err
		}
		switch mediaType {
		case types.DockerLayer:
			mediaType = types.OCILayer
		case types.DockerUncompressedLayer:
			mediaType = types.OCIUncompressedLayer
		}
		additions[i] = mutate.Addendum{Layer: layer, MediaType: mediaType}
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, diffID)
	}
	img, err := mutate.Append(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), additions...)
	if err != nil {
		return nil, err
	}
	return mutate.ConfigFile(img, config)
}

// configure makes the configuration of a base image that of the image which was made from it.
func configure(base *v1.Config, c Config) {
	base.Entrypoint, base.Cmd, base.Env, base.Shell, base.OnBuild = c.Entrypoint, c.Cmd, c.Env, c.Shell, c.OnBuild
	base.User, base.WorkingDir, base.StopSignal = c.User, c.WorkingDir, c.StopSignal
	base.Labels = maps.Collect(maps.All(base.Labels))
	maps.Copy(base.Labels, c.Labels)
	base.ExposedPorts, base.Volumes = withMembers(base.ExposedPorts, c.Ports), withMembers(base.Volumes, c.Volumes)
	if c.Healthcheck != nil {
		base.Healthcheck = new(v1.HealthConfig(*c.Healthcheck))
	}
}

func withMembers(set map[string]struct{}, members []string) map[string]struct{} {
	set = maps.Collect(maps.All(set))
	for _, member := range members {
		set[member] = struct{}{}
	}
	return set
}
