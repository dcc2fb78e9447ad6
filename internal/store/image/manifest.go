package image

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/internal/sys/bom"
)

const (
	maxDocument     = 8 << 20 // an index, a manifest or a configuration
	maxIndexDepth   = 4
	maxSourceLayers = 256
)

var hostPlatform = v1.Platform{OS: "linux", Architecture: runtime.GOARCH}

// A repository holds content by digest, as registries and OCI layouts do. What it
// returns is unverified.
type repository interface {
	// document returns JSON. Kind is where a registry keeps it: "manifests" or "blobs".
	document(ctx context.Context, kind string, digest v1.Hash) (io.ReadCloser, error)
	layer(d v1.Descriptor) (*blob, error)
}

// A manifest is an image's manifest or an index of them. Their fields tell which.
type manifest struct {
	SchemaVersion int
	Manifests     []v1.Descriptor
	Config        v1.Descriptor
	Layers        []v1.Descriptor
}

// fromRepository builds the image that has the given digest in repo.
func (p *pull) fromRepository(ctx context.Context, repo repository, digest v1.Hash) (Image, error) {
	m, err := resolve(ctx, repo, digest)
	if err != nil {
		return Image{}, err
	}
	var config configFile
	if err := fetchDocument(ctx, repo, "blobs", m.Config.Digest, &config); err != nil {
		return Image{}, fmt.Errorf("configuration %s: %w", m.Config.Digest, err)
	}
	if err := config.check(len(m.Layers)); err != nil {
		return Image{}, err
	}
	blobs := make([]*blob, len(m.Layers))
	for i, d := range m.Layers {
		switch {
		case len(d.URLs) > 0:
			err = errors.New("it is a foreign layer, kept at a URL that the image chooses; push the image with all its layers")
		case strings.HasSuffix(string(d.MediaType), "+encrypted"):
			err = errors.New("encrypted layers are not supported")
		case d.Digest.Algorithm != "sha256":
			err = errors.New("only sha256 digests are supported")
		case d.Size < 0 || d.Size > maxStream:
			err = fmt.Errorf("its size of %d bytes is outside the limit of %d GiB", d.Size, maxStream>>30)
		default:
			blobs[i], err = repo.layer(d)
		}
		if err != nil {
			return Image{}, fmt.Errorf("layer %s: %w", d.Digest, err)
		}
		blobs[i].diffID = config.RootFS.DiffIDs[i]
	}
	layers, err := p.assemble(ctx, blobs)
	return Image{Digest: digest.String(), Layers: layers, Config: config.run()}, err
}

// resolve follows indexes from digest to the manifest for this host.
func resolve(ctx context.Context, repo repository, digest v1.Hash) (manifest, error) {
	for range maxIndexDepth + 1 {
		var m manifest
		err := fetchDocument(ctx, repo, "manifests", digest, &m)
		switch {
		case err != nil:
			return m, fmt.Errorf("manifest %s: %w", digest, err)
		case m.SchemaVersion != 2:
			return m, fmt.Errorf("manifest schema %d is not supported; push the image again with a current tool", m.SchemaVersion)
		case m.Config.Digest == v1.Hash{}:
			digest, err = choosePlatform(m.Manifests)
			if err != nil {
				return m, err
			}
		case !m.Config.MediaType.IsConfig() && m.Config.MediaType != "application/octet-stream":
			return m, fmt.Errorf("not a container image: its configuration is of type %q", m.Config.MediaType)
		default:
			return m, nil
		}
	}
	return manifest{}, fmt.Errorf("indexes nest deeper than the limit of %d", maxIndexDepth)
}

// choosePlatform returns the entry of an index that suits this host best.
func choosePlatform(entries []v1.Descriptor) (v1.Hash, error) {
	for _, suits := range []func(*v1.Platform) bool{
		// A later variant, such as amd64/v3, may need a newer processor.
		func(p *v1.Platform) bool { return isHost(p) && slices.Contains([]string{"", "v1", "v8"}, p.Variant) },
		isHost,
		func(p *v1.Platform) bool { return p == nil },
	} {
		for _, d := range entries {
			if suits(d.Platform) {
				return d.Digest, nil
			}
		}
	}
	var offered []string
	for _, d := range entries {
		if d.Platform.OS != "unknown" { // an attestation
			offered = append(offered, d.Platform.String())
		}
	}
	return v1.Hash{}, fmt.Errorf("no image for %s; the platforms offered are %q", hostPlatform, offered)
}

func isHost(p *v1.Platform) bool {
	return p != nil && p.OS == hostPlatform.OS && p.Architecture == hostPlatform.Architecture
}

// A configFile is the part of an image's configuration that matters here.
type configFile struct {
	OS, Architecture string
	RootFS           v1.RootFS
	Config           struct {
		Entrypoint, Cmd, Env, Shell, OnBuild []string
		User, WorkingDir, StopSignal         string
	}
}

func (c *configFile) run() Config {
	r := c.Config
	return Config{
		Entrypoint: r.Entrypoint, Cmd: r.Cmd, Env: r.Env, User: r.User, WorkingDir: r.WorkingDir, StopSignal: r.StopSignal, Shell: r.Shell, OnBuild: r.OnBuild,
	}
}

// check reports whether this host can run the image, whose manifest has so many layers.
func (c *configFile) check(layers int) error {
	switch {
	case c.OS != "" && c.OS != hostPlatform.OS, c.Architecture != "" && c.Architecture != hostPlatform.Architecture:
		return fmt.Errorf("the image is for %s/%s, and this host is %s", c.OS, c.Architecture, hostPlatform)
	case layers > maxSourceLayers:
		return fmt.Errorf("the image has %d layers, more than the limit of %d", layers, maxSourceLayers)
	case layers != len(c.RootFS.DiffIDs):
		return fmt.Errorf("the manifest lists %d layers, but the configuration %d", layers, len(c.RootFS.DiffIDs))
	}
	return nil
}

// fetchDocument decodes into v the JSON that has the given digest.
func fetchDocument(ctx context.Context, repo repository, kind string, digest v1.Hash, v any) error {
	r, err := repo.document(ctx, kind, digest)
	if err != nil {
		return err
	}
	defer r.Close()
	got, err := readDocument(r, v)
	if got != (v1.Hash{}) && got != digest {
		return fmt.Errorf("the content has a different digest, %s", got)
	}
	return err
}

// readDocument decodes JSON into v. It returns the digest of what it read, even if
// that does not decode.
func readDocument(r io.Reader, v any) (v1.Hash, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxDocument+1))
	if err != nil {
		return v1.Hash{}, err
	}
	if len(data) > maxDocument {
		return v1.Hash{}, fmt.Errorf("larger than the limit of %d MiB", maxDocument>>20)
	}
	digest, _, err := v1.SHA256(bytes.NewReader(data))
	if err != nil {
		return v1.Hash{}, err
	}
	return digest, json.Unmarshal(bom.Trim(data), v)
}
