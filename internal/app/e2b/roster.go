package e2b

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// The labels of a server's sandboxes. Only the first is there from the start.
const (
	labelRecipe   = "serve.recipe" // a digest of the request of the pool that started it, or bespoke
	labelOwner    = "serve.key"
	labelTemplate = "serve.template"
	labelTerms    = ".serve.terms" // not for the record, since it has the caller's variables
)

const (
	// maxInquiries is how many supervisors a listing asks at once.
	maxInquiries = 16
	// inquiryTimeout keeps one that does not answer from holding up the rest.
	inquiryTimeout = 10 * time.Second
)

// terms are what a caller asked of a sandbox. They are stored in a label, for later
// releases to read: fields may be added, but never changed.
type terms struct {
	Template  string            `json:"template"`
	Narrowing narrowing         `json:"narrowing"`
	Metadata  map[string]string `json:"metadata,omitempty"`
	Env       map[string]string `json:"env,omitempty"`
	AutoPause bool              `json:"auto_pause,omitempty"`
	Since     time.Time         `json:"since"`
	// Repeat is the Idempotency-Key of the request, and Request a digest of its body.
	Repeat  string `json:"repeat,omitempty"`
	Request string `json:"request,omitempty"`
}

// A tenancy is a sandbox that is some key's. It never changes.
type tenancy struct {
	box   *client.Sandbox
	owner string
	terms
}

func (t *tenancy) id() string { return t.box.Name }

func (t *tenancy) isOf(key *apikey.Key) bool {
	return t.owner == key.Name && t.box.Namespace == key.Namespace
}

func (t *tenancy) labels() map[string]string {
	encoded, _ := json.Marshal(t.terms) // nothing in them can fail
	return map[string]string{labelOwner: t.owner, labelTemplate: t.Template, labelTerms: string(encoded)}
}

// tenancyOf returns nil for a sandbox that is nobody's.
func tenancyOf(box *client.Sandbox, labels map[string]string) *tenancy {
	t := &tenancy{box: box, owner: labels[labelOwner]}
	if t.owner == "" || json.Unmarshal([]byte(labels[labelTerms]), &t.terms) != nil {
		return nil
	}
	return t
}

// A roster remembers whose each sandbox is, and holds keys to their quotas.
type roster struct {
	mu       sync.Mutex
	byName   map[[2]string]*tenancy // by namespace and name
	reserved map[string]int         // by owner
}

func nameOf(box *client.Sandbox) [2]string { return [2]string{box.Namespace, box.Name} }

func (r *roster) add(t *tenancy) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.byName[nameOf(t.box)] = t
}

func (r *roster) drop(t *tenancy) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byName, nameOf(t.box))
}

func (r *roster) get(namespace, name string) *tenancy {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byName[[2]string{namespace, name}]
}

func (r *roster) where(wanted func(*tenancy) bool) []*tenancy {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(r.byName)), func(t *tenancy) bool { return !wanted(t) })
}

func (r *roster) of(key *apikey.Key) []*tenancy {
	return r.where(func(t *tenancy) bool { return t.isOf(key) })
}

// reserve holds n places in a key's quota, if it has them.
func (r *roster) reserve(key *apikey.Key, n int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	taken := r.reserved[key.Name]
	for _, t := range r.byName {
		if t.isOf(key) {
			taken++
		}
	}
	if taken+n > key.MaxSandboxes {
		return false
	}
	r.reserved[key.Name] += n
	return true
}

// settle gives up one reserved place, to t unless that is nil.
func (r *roster) settle(key *apikey.Key, t *tenancy) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.reserved[key.Name]--; t != nil {
		r.byName[nameOf(t.box)] = t
	}
}

// reserve is the roster's, with a second look for sandboxes that have ended.
func (s *Server) reserve(ctx context.Context, key *apikey.Key, n int) error {
	if s.roster.reserve(key, n) {
		return nil
	}
	if _, err := s.refresh(ctx, key.Namespace); err != nil {
		return err
	}
	if s.roster.reserve(key, n) {
		return nil
	}
	return refuse(http.StatusTooManyRequests, "this key may have %d sandboxes at once, paused ones included: kill one, or have the operator raise its max_sandboxes", key.MaxSandboxes)
}

// find returns a key's sandbox, unless that is known to have ended.
func (s *Server) find(ctx context.Context, key *apikey.Key, id string) (*tenancy, error) {
	t := s.roster.get(key.Namespace, id)
	if t == nil { // another server may have made it
		box, live, err := s.Client.Named(ctx, key.Namespace, id)
		if err != nil {
			return nil, err
		}
		if live && box.Labels[labelRecipe] != "" {
			d, err := box.Describe(ctx)
			if err != nil {
				return nil, err
			}
			if t = tenancyOf(box, d.Labels); t != nil {
				s.roster.add(t)
			}
		}
	}
	if t == nil || !t.isOf(key) {
		return nil, errNotFound
	}
	return t, nil
}

// refresh drops the sandboxes that have ended, and returns those that are not on the roster.
func (s *Server) refresh(ctx context.Context, namespace string) (unknown []*client.Sandbox, err error) {
	before := s.roster.where(func(t *tenancy) bool { return t.box.Namespace == namespace })
	boxes, err := s.Client.List(ctx, namespace)
	if err != nil && boxes == nil {
		return nil, err
	}
	live := map[string]bool{}
	for _, box := range boxes {
		if live[box.ID] = true; box.Labels[labelRecipe] != "" && s.roster.get(namespace, box.Name) == nil {
			unknown = append(unknown, box)
		}
	}
	for _, t := range before {
		if !live[t.box.ID] {
			s.roster.drop(t)
		}
	}
	return unknown, nil
}

// survey brings the roster up to date. A sandbox that is nobody's joins a pool that
// wants it, or else is left to expire.
func (s *Server) survey(ctx context.Context, namespace string) error {
	unknown, err := s.refresh(ctx, namespace)
	unknown = slices.DeleteFunc(unknown, func(box *client.Sandbox) bool {
		_, ours := s.starting.Load(box.Name)
		return ours || s.poolFor(box.Labels[labelRecipe]).holds(box)
	})
	inquire(ctx, unknown, func(ctx context.Context, _ int, box *client.Sandbox) {
		d, err := box.Describe(ctx)
		if err != nil || d.Status == control.Starting {
			return // until the next time
		}
		if t := tenancyOf(box, d.Labels); t != nil {
			s.roster.add(t)
		} else if !s.poolFor(box.Labels[labelRecipe]).adopt(box, d) && d.ExpiresAt.Equal(d.Deadline) {
			_, _ = s.renew(ctx, box) // its server died before it could give it an expiry
		}
	})
	return err
}

// inquire calls ask for each item, several at once.
func inquire[T any](ctx context.Context, items []T, ask func(ctx context.Context, i int, item T)) {
	var group errgroup.Group
	group.SetLimit(maxInquiries)
	for i, item := range items {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, inquiryTimeout)
			defer cancel()
			ask(ctx, i, item)
			return nil
		})
	}
	_ = group.Wait()
}

func hasEnded(err error) bool { return errors.Is(err, wire.Ended) }
