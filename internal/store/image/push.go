package image

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/paddock-sandbox/paddock/internal/files/tartree"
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
	base, err := s.original(ctx, e)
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
		remote.WithTransport(guard{next: s.transport(), local: isLoopback(repo.RegistryStr()), stall: longestUpload}),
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
	config.Created, config.Config.User, config.Config.WorkingDir = v1.Time{Time: e.Created}, e.Config.User, e.Config.WorkingDir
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

// original returns the very image that was pulled, from where it was.
func (s *Store) original(ctx context.Context, e Export) (v1.Image, error) {
	digest, err := v1.NewHash(e.Digest)
	if err != nil {
		return nil, err
	}
	switch scheme, rest, _ := strings.Cut(e.Base, ":"); scheme {
	case "oci":
		dir, _, _ := strings.Cut(rest, ":")
		return originalLayout(ctx, dir, digest)
	case "docker-archive":
		img, err := tarball.Image(func() (io.ReadCloser, error) { return openPlain(rest) }, nil)
		if err != nil {
			return nil, err
		}
		return img, unchanged(img.ConfigName, digest)
	case "dir":
		return originalDirectory(ctx, rest, digest)
	}
	ref, err := name.ParseReference(e.Base, nameOptions(e.Base)...)
	if err != nil {
		return nil, err
	}
	var failures error
	for _, repo := range append(s.mirrorsOf(ref.Context()), ref.Context()) {
		img, err := remote.Image(repo.Digest(e.Digest), s.remoteOptions(ctx, repo)...)
		if err == nil {
			return img, nil
		}
		failures = errors.Join(err, failures)
	}
	return nil, failures
}

func unchanged(identify func() (v1.Hash, error), want v1.Hash) error {
	got, err := identify()
	if err == nil && got != want {
		return errors.New("it has changed since the snapshot was made")
	}
	return err
}

func originalDirectory(ctx context.Context, path string, digest v1.Hash) (v1.Image, error) {
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		root, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		r, w := io.Pipe()
		go func() { w.CloseWithError(errors.Join(tartree.Archive(ctx, w, root), root.Close())) }()
		return r, nil
	})
	if err == nil {
		err = unchanged(layer.DiffID, digest)
	}
	if err != nil {
		return nil, err
	}
	run := directoryConfig()
	img, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: hostPlatform.OS, Architecture: hostPlatform.Architecture,
		RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{Env: run.Env, Cmd: run.Cmd},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(img, layer)
}

// originalLayout finds a manifest by its digest, since the layout's tags may have moved.
func originalLayout(ctx context.Context, dir string, digest v1.Hash) (v1.Image, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	m, err := resolve(ctx, layout{root}, digest)
	if err != nil {
		return nil, err
	}
	return partial.CompressedToImage(layoutImage{dir, m})
}

type layoutImage struct {
	dir string
	manifest
}

func (layoutImage) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

func (i layoutImage) RawManifest() ([]byte, error) {
	return json.Marshal(v1.Manifest{SchemaVersion: 2, Config: i.Config, Layers: i.Layers})
}

func (i layoutImage) RawConfigFile() ([]byte, error) {
	r, err := layoutBlob{i.dir, i.Config}.Compressed()
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(io.LimitReader(r, maxDocument))
}

func (i layoutImage) LayerByDigest(digest v1.Hash) (partial.CompressedLayer, error) {
	for _, d := range i.Layers {
		if d.Digest == digest {
			return layoutBlob{i.dir, d}, nil
		}
	}
	return nil, fmt.Errorf("the image has no layer %s", digest)
}

type layoutBlob struct {
	dir string
	d   v1.Descriptor
}

func (b layoutBlob) Digest() (v1.Hash, error)            { return b.d.Digest, nil }
func (b layoutBlob) Size() (int64, error)                { return b.d.Size, nil }
func (b layoutBlob) MediaType() (types.MediaType, error) { return b.d.MediaType, nil }

func (b layoutBlob) Compressed() (io.ReadCloser, error) {
	return os.OpenInRoot(b.dir, "blobs/"+b.d.Digest.Algorithm+"/"+b.d.Digest.Hex)
}
