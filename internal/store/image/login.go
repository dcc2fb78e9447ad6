package image

import (
	"cmp"
	"context"
	"net/http"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// handshakeTTL is how long a handshake is used again. The token specification gives
// every token at least a minute.
const handshakeTTL = 30 * time.Second

// A handshake is what a look-up learns before it can ask for a tag.
type handshake struct {
	At        time.Time
	Challenge *transport.Challenge
	// Token is kept only if it took no login. So no secret is stored, and a login is
	// checked at every look-up.
	Token string
}

// A connection sends requests to a registry, with a token or a login if it wants one.
type connection struct {
	client *http.Client
	scheme string
}

// connectForLookUp returns a connection for a tag's look-up. If the tag is cached, which
// makes the look-up all that a start asks, the handshake is kept for the next ones.
func (r *registry) connectForLookUp(ctx context.Context) (connection, error) {
	var h handshake
	found := r.pull.readHint(r.handshakeKey, &h)
	age := time.Since(h.At)
	reused := found && h.Challenge != nil && age >= 0 && age < handshakeTTL
	if !reused {
		challenge, err := transport.Ping(ctx, r.repo.Registry, r.base)
		if err != nil {
			return connection{}, err
		}
		h = handshake{At: time.Now(), Challenge: challenge}
	}

	token := r.login.RegistryToken
	if r.auth == authn.Anonymous {
		token = h.Token
	}
	if token == "" && strings.EqualFold(h.Challenge.Scheme, "bearer") {
		granted, err := transport.Exchange(ctx, r.repo.Registry, r.auth, r.base, r.scopes(), h.Challenge)
		if err != nil {
			return connection{}, err
		}
		token = cmp.Or(granted.AccessToken, granted.Token)
	}
	if r.auth == authn.Anonymous {
		h.Token = token
	}
	if r.cached && !reused {
		r.pull.writeHint(r.handshakeKey, h)
	}

	t, err := transport.FromToken(r.repo.Registry, r.auth, r.base, h.Challenge, &transport.Token{Token: token})
	c := connection{&http.Client{Transport: t}, "https"}
	if h.Challenge.Insecure {
		c.scheme = "http"
	}
	return c, err
}

// connect returns the connection for downloads, which renews its token as it expires.
// It is made on first use, since other pulls may do all the downloading.
func (r *registry) connect(ctx context.Context) (connection, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.downloads.client == nil {
		t, err := transport.NewWithContext(ctx, r.repo.Registry, r.auth, r.base, r.scopes())
		if err != nil {
			return connection{}, err
		}
		r.downloads = connection{&http.Client{Transport: t}, r.repo.Scheme()}
	}
	return r.downloads, nil
}

func (r *registry) scopes() []string { return []string{r.repo.Scope(transport.PullScope)} }
