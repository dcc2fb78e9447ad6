package image

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	artifactType types.MediaType = "application/vnd.paddock.snapshot.v1"
	blobType     types.MediaType = "application/octet-stream"
	// maxArtifactIndex bounds the index of an artifact.
	maxArtifactIndex = 4 << 20
)

// A Repository keeps OCI artifacts, each an index and some blobs whose content is the caller's
// business. It uses Docker's credentials.
type Repository struct {
	store *Store
	name  name.Repository
}

// A Blob is the digest and the size of some bytes in a [Repository].
type Blob = v1.Descriptor

// Repository returns the one that REGISTRY/NAME names, and sends nothing yet.
func (s *Store) Repository(ref string) (Repository, error) {
	repo, err := name.NewRepository(ref, append(nameOptions(ref), name.StrictValidation)...)
	if err != nil {
		return Repository{}, fmt.Errorf("want REGISTRY/NAME in lower case, with no tag: %w", err)
	}
	return Repository{s, repo}, nil
}

func (r Repository) String() string { return r.name.Name() }

func (r Repository) options(ctx context.Context) []remote.Option {
	return r.store.remoteOptions(ctx, r.name)
}

func (r Repository) explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", r.name, printableError{err})
}

// An upload is a blob that can be read any number of times.
type upload struct {
	blob Blob
	open func() io.Reader
}

func (u upload) Digest() (v1.Hash, error)            { return u.blob.Digest, nil }
func (u upload) Size() (int64, error)                { return u.blob.Size, nil }
func (u upload) MediaType() (types.MediaType, error) { return u.blob.MediaType, nil }
func (u upload) Compressed() (io.ReadCloser, error)  { return io.NopCloser(u.open()), nil }

// Upload sends a blob, unless the repository has it. Each call of open must give the same bytes.
func (r Repository) Upload(ctx context.Context, open func() io.Reader) (Blob, error) {
	digest, size, err := v1.SHA256(open())
	if err != nil {
		return Blob{}, err
	}
	blob := Blob{MediaType: blobType, Digest: digest, Size: size}
	layer, err := partial.CompressedToLayer(upload{blob, open})
	if err == nil {
		err = remote.WriteLayer(r.name, layer, r.options(ctx)...)
	}
	return blob, r.explain(err)
}

// Download copies a blob to w. What it has written is the blob only if there is no error.
func (r Repository) Download(ctx context.Context, w io.Writer, blob Blob) error {
	layer, err := remote.Layer(r.name.Digest(blob.Digest.String()), r.options(ctx)...)
	if err != nil {
		return r.explain(err)
	}
	body, err := layer.Compressed()
	if err != nil {
		return r.explain(err)
	}
	defer body.Close()
	digest, _, err := v1.SHA256(io.TeeReader(io.LimitReader(body, blob.Size), w))
	if err == nil && digest != blob.Digest {
		err = fmt.Errorf("the blob %s does not match its digest", blob.Digest)
	}
	return r.explain(err)
}

type rawManifest []byte

func (m rawManifest) RawManifest() ([]byte, error)      { return m, nil }
func (rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

// Put gives a tag to an index and the blobs that have been uploaded for it.
func (r Repository) Put(ctx context.Context, tag string, index []byte, blobs []Blob) error {
	config, err := r.Upload(ctx, func() io.Reader { return bytes.NewReader(index) })
	if err != nil {
		return err
	}
	if blobs == nil { // some registries want a layer
		blobs = []Blob{config}
	}
	config.MediaType = artifactType
	text, err := json.Marshal(v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: config, Layers: blobs})
	if err != nil {
		return err
	}
	return r.explain(remote.Put(r.name.Tag(tag), rawManifest(text), r.options(ctx)...))
}

// Get returns the index that has a tag. The error is fs.ErrNotExist if there is none.
func (r Repository) Get(ctx context.Context, tag string) ([]byte, error) {
	found, err := remote.Get(r.name.Tag(tag), r.options(ctx)...)
	if statusOf(err) == http.StatusNotFound {
		return nil, fs.ErrNotExist
	}
	if err != nil {
		return nil, r.explain(err)
	}
	m, err := v1.ParseManifest(bytes.NewReader(found.Manifest))
	if err != nil || m.Config.Size > maxArtifactIndex {
		return nil, r.explain(errors.New("the tag " + tag + " is not one of Paddock's"))
	}
	var index bytes.Buffer
	err = r.Download(ctx, &index, m.Config)
	return index.Bytes(), err
}
