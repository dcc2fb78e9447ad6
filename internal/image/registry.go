package image

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

var manifestTypes = strings.Join([]string{
	string(types.OCIImageIndex), string(types.OCIManifestSchema1),
	string(types.DockerManifestList), string(types.DockerManifestSchema2),
}, ",")

// fromRegistry pulls a registry reference. A digest that was pulled from the same
// repository before needs no network. A tag is looked up every time, and stands for
// what it last named only while the registry is unavailable.
func (p *pull) fromRegistry(ctx context.Context, text string) (Image, error) {
	ref, err := name.ParseReference(text)
	if err != nil {
		return Image{}, fmt.Errorf("want [REGISTRY/]NAME[:TAG][@DIGEST] in lower case, oci:DIR, docker-archive:FILE or dir:PATH: %w", err)
	}
	repo := ref.Context()
	source, keychain := "registry", authn.Keychain(authn.DefaultKeychain)
	if p.Anonymous {
		source, keychain = "anonymous", authn.NewMultiKeychain()
	}
	keyOf := func(identifier string) string { return key(source, repo.Name(), identifier) }
	last, known := p.recall(keyOf(ref.Identifier()))
	_, pinned := ref.(name.Digest)
	if known && pinned {
		return last, nil
	}

	base := p.transport()
	defer base.CloseIdleConnections()
	var digest v1.Hash
	r, err := connect(ctx, repo, keychain, guard{next: base, local: isLoopback(repo.RegistryStr()), stall: p.stall}, p.meter)
	if err == nil {
		digest, err = r.lookUp(ctx, ref)
	}
	if known && ctx.Err() == nil && Unavailable(err) {
		p.meter.send(Offline)
		return last, nil
	} else if err != nil {
		return Image{}, p.explain(err, repo)
	}
	img, err := p.cached(ctx, keyOf(digest.String()), func() (Image, error) { return p.fromRepository(ctx, r, digest) })
	if err != nil || pinned || known && last.Digest == img.Digest {
		return img, p.explain(err, repo)
	}
	return img, p.remember(ctx, keyOf(ref.Identifier()), img)
}

// Unavailable reports whether err says that the registry could not answer, as opposed
// to its answering no or having a bad certificate.
func Unavailable(err error) bool {
	if reply, ok := errors.AsType[*transport.Error](err); ok {
		return reply.StatusCode >= http.StatusInternalServerError || reply.StatusCode == http.StatusTooManyRequests
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return false
	}
	_, network := errors.AsType[*net.OpError](err)
	return network || errors.Is(err, errStalled) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// explain adds to a registry's refusal what to do about it.
func (p *pull) explain(err error, repo name.Repository) error {
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("the registry's certificate is not trusted; give its CA as upstream_ca: %w", err)
	}
	if reply, ok := errors.AsType[*transport.Error](err); ok {
		switch reply.StatusCode {
		case http.StatusUnauthorized, http.StatusForbidden:
			if p.Anonymous {
				return fmt.Errorf("access denied without a login; check the name, or have the operator add %q to the profile's registry_logins: %w", repo.RegistryStr(), err)
			}
			return fmt.Errorf("access denied; check the name, or run `docker login %s` as the user that runs Paddock: %w", repo.RegistryStr(), err)
		case http.StatusNotFound:
			return fmt.Errorf("not found in %s: %w", repo, err)
		}
	}
	return err
}

// A registry is one repository of a registry, logged in to.
type registry struct {
	repo   name.Repository
	client *http.Client
	meter  *meter
}

func connect(ctx context.Context, repo name.Repository, keychain authn.Keychain, g guard, m *meter) (*registry, error) {
	auth, err := authn.Resolve(ctx, keychain, repo)
	if err != nil {
		return nil, fmt.Errorf("read Docker's credentials: %w", err)
	}
	if g.local {
		if repo.Registry, err = name.NewRegistry(repo.RegistryStr(), name.Insecure); err != nil {
			return nil, err
		}
	}
	base := transport.NewRetry(transport.NewUserAgent(g, "paddock"))
	t, err := transport.NewWithContext(ctx, repo.Registry, auth, base, []string{repo.Scope(transport.PullScope)})
	if err != nil {
		return nil, err
	}
	return &registry{repo: repo, client: &http.Client{Transport: t}, meter: m}, nil
}

// request asks for a path under the repository, from a byte on.
func (r *registry) request(ctx context.Context, method, path string, from int64) (*http.Response, error) {
	target := fmt.Sprintf("%s://%s/v2/%s/%s", r.repo.Scheme(), r.repo.RegistryStr(), r.repo.RepositoryStr(), path)
	req, err := http.NewRequestWithContext(ctx, method, target, nil)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(path, "manifests/") {
		req.Header.Set("Accept", manifestTypes)
	}
	if from > 0 {
		req.Header.Set("Range", fmt.Sprintf("bytes=%d-", from))
	}
	resp, err := r.client.Do(req)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return nil, failed.Err // without the URL, which after a redirect may be signed
	}
	if err := transport.CheckError(resp, http.StatusOK, http.StatusPartialContent); err != nil {
		resp.Body.Close()
		return nil, err
	}
	return resp, nil
}

func (r *registry) get(ctx context.Context, path string) (io.ReadCloser, error) {
	resp, err := r.request(ctx, http.MethodGet, path, 0)
	if err != nil {
		return nil, err
	}
	return resp.Body, nil
}

// lookUp returns the digest that ref names. It tries HEAD first, which Docker Hub
// does not count as a pull.
func (r *registry) lookUp(ctx context.Context, ref name.Reference) (v1.Hash, error) {
	if _, pinned := ref.(name.Digest); pinned {
		return v1.NewHash(ref.Identifier())
	}
	path := "manifests/" + ref.Identifier()
	resp, err := r.request(ctx, http.MethodHead, path, 0)
	if err == nil {
		resp.Body.Close()
		if digest, err := v1.NewHash(resp.Header.Get("Docker-Content-Digest")); err == nil {
			return digest, nil
		}
	} else if Unavailable(err) {
		return v1.Hash{}, err
	}
	body, err := r.get(ctx, path) // whose refusal, unlike HEAD's, says why
	if err != nil {
		return v1.Hash{}, err
	}
	defer body.Close()
	digest, err := readDocument(body, new(manifest))
	if err != nil {
		return v1.Hash{}, fmt.Errorf("manifest: %w", err)
	}
	return digest, nil
}

func (r *registry) manifest(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	return r.get(ctx, "manifests/"+digest.String())
}

func (r *registry) config(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	return r.get(ctx, "blobs/"+digest.String())
}

func (r *registry) layer(d v1.Descriptor) (*blob, error) {
	b := &blob{origin: r.repo.RegistryStr(), digest: d.Digest, size: d.Size}
	b.open = func(ctx context.Context, path string) (io.ReadCloser, error) { return r.download(ctx, b, path) }
	// A registry that has the bytes is trusted to say which of its repositories do.
	b.confirm = func(ctx context.Context) error {
		resp, err := r.request(ctx, http.MethodHead, "blobs/"+d.Digest.String(), 0)
		if err != nil {
			return err
		}
		return resp.Body.Close()
	}
	return b, nil
}
