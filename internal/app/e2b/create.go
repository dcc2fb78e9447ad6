package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxTerms leaves room among a sandbox's labels for the others.
const maxTerms = 60 * plan.KiB

type createRequest struct {
	TemplateID string            `json:"templateID"`
	Timeout    *seconds          `json:"timeout"`
	Metadata   map[string]string `json:"metadata"`
	EnvVars    map[string]string `json:"envVars"`
	AutoPause  bool              `json:"autoPause"`
	narrowing

	// Access is always secured, a pause always keeps memory, and a request always wakes.
	Secure          bool  `json:"secure"`
	AutoPauseMemory *bool `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
}

func (s *Server) create(c *call) error {
	var req createRequest
	if err := decode(c.body, &req); err != nil {
		return err
	}
	if isFalse(req.AutoPauseMemory) {
		return errKeepsMemory
	}
	if err := policy.CheckEnv(req.EnvVars); err != nil {
		return err
	}
	t := &tenancy{owner: c.key.Name, terms: terms{
		Template: cmp.Or(req.TemplateID, BaseTemplate), Narrowing: req.narrowing, Metadata: req.Metadata, Env: req.EnvVars,
		AutoPause: req.AutoPause, Repeat: c.Header.Get("Idempotency-Key"), Request: digest(c.body),
	}}
	if plan.Size(len(t.labels()[labelTerms])) > maxTerms {
		return invalid("metadata and envVars together take more than the limit of %s: pass large input in a file", maxTerms)
	}
	spec, err := s.specFor(c.key, t.terms)
	if err != nil {
		return err
	}
	t, err = s.once(c.key, t, func() error { return s.provide(c.Context(), c.key, spec, t, req.Timeout) })
	if err != nil {
		return err
	}
	return c.reply(http.StatusCreated, s.access(c.key, t))
}

// once calls provide, unless the request repeats one whose sandbox is starting or running.
func (s *Server) once(key *apikey.Key, t *tenancy, provide func() error) (*tenancy, error) {
	if t.Repeat == "" {
		return t, provide()
	}
	first, err, _ := s.repeats.Do(key.Name+" "+t.Repeat, func() (any, error) {
		for _, other := range s.roster.of(key) {
			if other.Repeat == t.Repeat {
				return other, nil
			}
		}
		return t, provide()
	})
	if err == nil && first.(*tenancy).Request != t.Request {
		err = refuse(http.StatusConflict, "that Idempotency-Key came before with another request")
	}
	return first.(*tenancy), err
}

// provide finds or starts a sandbox, and completes t with it.
func (s *Server) provide(ctx context.Context, key *apikey.Key, spec client.Spec, t *tenancy, timeout *seconds) (err error) {
	ttl, err := timeout.duration()
	if err != nil {
		return err
	}
	if err := s.reserve(ctx, key, 1); err != nil {
		return err
	}
	defer func() { s.settle(key, t, err) }()

	pool := s.poolFor(s.recipeOf(spec.Request))
	for {
		box, ok := pool.take(func(s spare) bool { return !timeout.exceeds(time.Until(s.deadline)) })
		if !ok {
			break
		}
		if err := s.claim(ctx, box, t, ttl); err == nil {
			return nil
		}
		go s.discard(ctx, box)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return s.startFor(ctx, key, spec, func(box *client.Sandbox) error { return s.claimNew(ctx, box, t, timeout) })
}

// settle ends a reservation, which err says the fate of.
func (s *Server) settle(key *apikey.Key, t *tenancy, err error) {
	if err != nil {
		s.roster.settle(key, nil)
		return
	}
	s.roster.settle(key, t)
	s.Log.Info("created", "sandbox", t.id(), "key", key.Name, "template", t.Template)
}

// startFor is start in a key's turn. No pool, here or at another server, takes its sandbox.
func (s *Server) startFor(ctx context.Context, key *apikey.Key, spec client.Spec, use func(*client.Sandbox) error) error {
	starts := s.accounts[key.Name].starts
	select {
	case starts <- struct{}{}:
		defer func() { <-starts }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return s.start(ctx, spec, bespoke, use)
}

// start starts a sandbox that is nobody's, and removes it if use fails.
func (s *Server) start(ctx context.Context, spec client.Spec, recipe string, use func(*client.Sandbox) error) error {
	if !s.open.TryRLock() {
		return refuse(http.StatusServiceUnavailable, "the server is shutting down")
	}
	defer s.open.RUnlock()
	spec.Name, spec.Labels = client.NewName(), map[string]string{labelRecipe: recipe}
	s.starting.Store(spec.Name, nil) // which keeps surveys from it
	defer s.starting.Delete(spec.Name)

	box, err := s.Client.Start(ctx, spec)
	if err != nil {
		return err
	}
	if err = use(box); err != nil && !errors.Is(err, wire.Conflict) {
		s.remove(ctx, box)
	}
	if hasEnded(err) {
		return errors.New("the sandbox ended as soon as it started: a template's command must keep running")
	}
	return err
}

// claimNew is claim for a sandbox whose plan has not been seen yet.
func (s *Server) claimNew(ctx context.Context, box *client.Sandbox, t *tenancy, timeout *seconds) error {
	d, err := box.Describe(ctx)
	if err != nil {
		return err
	}
	if timeout.exceeds(d.Plan.Limits.Timeout) {
		return errTooLong(d.Plan.Limits.Timeout)
	}
	ttl, err := timeout.duration()
	if err != nil {
		return err
	}
	return s.claim(ctx, box, t, ttl)
}

// claim makes a sandbox that is nobody's into t. It is seen through even if the caller
// has gone, so that it is known whose the sandbox is.
func (s *Server) claim(ctx context.Context, box *client.Sandbox, t *tenancy, ttl time.Duration) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	t.box, t.Since = box, time.Now().UTC()
	_, err := box.Amend(ctx, control.Amendment{
		If: unowned, Labels: t.labels(), Expiry: &control.Expiry{After: ttl, Pause: t.AutoPause},
	})
	if err != nil {
		return fmt.Errorf("claim the sandbox: %w", err)
	}
	return nil
}

// seconds is a time to live.
type seconds int32

// usualTimeout is what the SDKs send when their caller gives none.
const usualTimeout seconds = 300

func (s *seconds) duration() (time.Duration, error) {
	if s == nil {
		s = new(usualTimeout)
	} else if *s < 0 {
		return 0, invalid("timeout cannot be negative")
	}
	return max(time.Duration(*s)*time.Second, time.Millisecond), nil
}

// exceeds reports whether the caller chose to ask for more than limit.
func (s *seconds) exceeds(limit time.Duration) bool {
	return s != nil && *s != usualTimeout && time.Duration(*s)*time.Second > limit
}

func errTooLong(left time.Duration) error {
	return invalid("timeout can be at most %d seconds, which is what the template's limits.timeout leaves; the operator can raise that", int(left.Seconds()))
}

func isFalse(setting *bool) bool { return setting != nil && !*setting }
