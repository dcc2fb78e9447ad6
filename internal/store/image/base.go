package image

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// openBase opens the image that was pulled, by its digest, at the place that it came from.
func (s *Store) openBase(ctx context.Context, e Export) (v1.Image, error) {
	if e.Base == plan.Scratch {
		return emptyImage(Config{})
	}
	digest, err := v1.NewHash(e.Digest)
	if err != nil {
		return nil, err
	}
	switch scheme, rest, _ := strings.Cut(e.Base, ":"); scheme {
	case "oci":
		dir, _, _ := strings.Cut(rest, ":")
		return openBaseLayout(ctx, dir, digest)
	case "docker-archive":
		img, err := tarball.Image(func() (io.ReadCloser, error) { return openPlain(rest) }, nil)
		if err != nil {
			return nil, err
		}
		return img, checkUnchanged(img.ConfigName, digest)
	case "dir":
		return openBaseDirectory(ctx, rest, digest)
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

func checkUnchanged(identify func() (v1.Hash, error), want v1.Hash) error {
	got, err := identify()
	if err == nil && got != want {
		return errors.New("it has changed since the snapshot was made")
	}
	return err
}

func openBaseDirectory(ctx context.Context, path string, digest v1.Hash) (v1.Image, error) {
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		root, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		r, w := io.Pipe()
		go func() {
			defer root.Close()
			w.CloseWithError(tartree.Archive(ctx, w, root))
		}()
		return r, nil
	})
	if err == nil {
		err = checkUnchanged(layer.DiffID, digest)
	}
	if err != nil {
		return nil, err
	}
	img, err := emptyImage(directoryConfig())
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(img, layer)
}

func emptyImage(run Config) (v1.Image, error) {
	return mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: hostPlatform.OS, Architecture: hostPlatform.Architecture,
		RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{Env: run.Env, Cmd: run.Cmd},
	})
}

// openBaseLayout finds a manifest by its digest, since the layout's tags may have moved.
func openBaseLayout(ctx context.Context, dir string, digest v1.Hash) (v1.Image, error) {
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
	return os.OpenInRoot(b.dir, blobPath(b.d.Digest))
}
