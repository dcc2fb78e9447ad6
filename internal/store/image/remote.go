package image

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"reflect"
	"slices"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A source is a repository that may deliver a reference: its own, or a mirror's.
type source struct {
	repo name.Repository
	// key names the image that the reference last named here. Only the source that
	// answered last has one.
	key string
}

// fromRegistry pulls a registry reference from the first of its mirrors that delivers
// it, or else from the registry. A digest that was pulled from the same repository before
// needs no network. A tag is looked up every time, and stands for what it last named only
// while the source that named it is unavailable.
func (p *pull) fromRegistry(ctx context.Context, text string) (Image, error) {
	ref, err := name.ParseReference(text)
	if err != nil {
		return Image{}, fmt.Errorf("want [REGISTRY/]NAME[:TAG][@DIGEST] in lower case, oci:DIR, docker-archive:FILE or dir:PATH: %w", err)
	}
	repo := ref.Context()
	_, pinned := ref.(name.Digest)
	if pinned {
		if img, ok := p.loadImage(p.digestKey(repo, ref.Identifier())); ok {
			return img, nil
		}
	}

	var sources []source
	for _, mirror := range p.mirrorsOf(repo) {
		sources = append(sources, source{mirror, p.keyIn(repo, ref.Identifier()+" at "+mirror.Name())})
	}
	sources = append(sources, source{repo, p.keyIn(repo, ref.Identifier())})
	var last Image
	lastFrom := -1
	for i, s := range sources {
		if img, ok := p.loadImage(s.key); ok {
			last, lastFrom = img, i
		}
	}

	failures := make([]error, len(sources))
	for i, s := range sources {
		img, err := p.fromSource(ctx, ref, s.repo, lastFrom >= 0)
		switch {
		case ctx.Err() != nil:
			return Image{}, ctx.Err()
		case err == nil && (pinned || i == lastFrom && reflect.DeepEqual(img, last)):
			return img, nil
		case err == nil:
			return img, p.storeTag(ctx, img, s, sources)
		case isDenial(err) || statusOf(err) == http.StatusNotFound:
			_ = os.Remove(p.imagePath(s.key)) // so that a later outage does not bring the tag back
		}
		failures[i] = p.explain(err, repo, s.repo)
		if i < len(sources)-1 {
			failures[i] = fmt.Errorf("mirror %s: %w", s.repo.RegistryStr(), failures[i])
			p.meter.reportReason(Notice, fmt.Errorf("passing over %w", failures[i]))
		}
	}
	if lastFrom >= 0 && isOutage(failures[lastFrom]) {
		p.meter.reportReason(Offline, failures[lastFrom])
		return last, nil
	}
	slices.Reverse(failures) // the registry's own answer first
	return Image{}, errors.Join(failures...)
}

// keyIn returns the key of something about repo. What is learnt with Docker's
// credentials has other keys than what is learnt without them.
func (p *pull) keyIn(repo name.Repository, what string) string {
	if p.Anonymous {
		return key("anonymous", repo.Name(), what)
	}
	return key("registry", repo.Name(), what)
}

// digestKey returns the key of the image that has a digest in repo.
func (p *pull) digestKey(repo name.Repository, digest string) string {
	return p.keyIn(repo, digest+" with "+configFormat)
}

// fromSource pulls ref from repo. Cached says that the store has an earlier image for it.
func (p *pull) fromSource(ctx context.Context, ref name.Reference, repo name.Repository, cached bool) (Image, error) {
	r, err := p.openRegistry(ctx, repo, ref.Identifier(), cached)
	if err != nil {
		return Image{}, err
	}
	defer r.close()
	digest, err := r.lookUp(ctx, ref)
	if err != nil {
		return Image{}, err
	}
	return p.cached(ctx, p.digestKey(ref.Context(), digest.String()), func() (Image, error) { return p.fromRepository(ctx, r, digest) })
}

// storeTag stores what a tag names at one source, and forgets what it named at the others.
func (p *pull) storeTag(ctx context.Context, img Image, at source, all []source) error {
	for _, other := range all {
		if other.key != at.key {
			_ = os.Remove(p.imagePath(other.key)) // most have none
		}
	}
	return p.storeImage(ctx, at.key, img)
}

// An outageError is a registry's failure to answer. The type distinguishes it from the
// same error with another cause, such as a layer that was cut short before it was pushed.
type outageError struct{ error }

func (e outageError) Unwrap() error { return e.error }

// markOutage takes the error of an exchange with a registry, and marks it if it is an outage.
func markOutage(err error) error {
	if Unavailable(err) {
		return outageError{err}
	}
	return err
}

func isOutage(err error) bool {
	_, ok := errors.AsType[outageError](err)
	return ok
}

// Unavailable reports whether err says that the registry could not answer, as opposed
// to its answering no or having a bad certificate.
func Unavailable(err error) bool {
	if isOutage(err) {
		return true
	}
	if status := statusOf(err); status != 0 {
		return status >= http.StatusInternalServerError || status == http.StatusTooManyRequests
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return false
	}
	_, network := errors.AsType[*net.OpError](err)
	return network || errors.Is(err, errThrottled) || errors.Is(err, errStalled) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// statusOf returns the status of the reply that err reports, or zero if there was none.
func statusOf(err error) int {
	if reply, ok := errors.AsType[*transport.Error](err); ok {
		return reply.StatusCode
	}
	return 0
}

func isDenial(err error) bool {
	return statusOf(err) == http.StatusUnauthorized || statusOf(err) == http.StatusForbidden
}

// explain adds to a registry's refusal what to do about it. Named is the repository of
// the reference, and repo the one that was asked.
func (p *pull) explain(err error, named, repo name.Repository) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case untrusted:
		return fmt.Errorf("the registry's certificate is not trusted; give its CA as upstream_ca: %w", err)
	case isDenial(err) && p.Anonymous:
		return wire.Invalid.Errorf("access denied without a login; check the name, or have the operator add %q to the profile's registry_logins: %w", named.RegistryStr(), err)
	case isDenial(err):
		return wire.Invalid.Errorf("access denied; check the name, or run `docker login %s` as the user that runs Paddock: %w", repo.RegistryStr(), err)
	case statusOf(err) == http.StatusNotFound:
		return wire.Invalid.Errorf("not found in %s: %w", repo, err)
	}
	return err
}
