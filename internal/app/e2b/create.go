package e2b

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxOptions leaves room among a sandbox's labels for the others.
const maxOptions = 60 * plan.KiB

type createRequest struct {
	TemplateID string            `json:"templateID"`
	Timeout    seconds           `json:"timeout"`
	Metadata   map[string]string `json:"metadata"`
	EnvVars    map[string]string `json:"envVars"`
	AutoPause  bool              `json:"autoPause"`
	Volumes    []volumeMount     `json:"volumeMounts"`
	restrictions

	// Access is always secured, and it is the SDK that starts MCP servers, with a command.
	Secure bool `json:"secure"`
	MCP    any  `json:"mcp"`

	AutoPauseMemory *bool `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
}

func (s *Server) create(c *call) error {
	req := createRequest{Timeout: defaultTimeout}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	if err := policy.CheckEnv(req.EnvVars); err != nil {
		return err
	}
	opts := options{
		Template: cmp.Or(req.TemplateID, BaseTemplate), Restrictions: req.restrictions, Metadata: req.Metadata, Env: req.EnvVars,
		AutoPause: req.AutoPause, IdempotencyKey: c.Header.Get("Idempotency-Key"), RequestDigest: digest(c.body),
		DropMemory: isFalse(req.AutoPauseMemory), AutoResume: req.AutoResume.Enabled,
	}
	if err := opts.choosePorts(c.key); err != nil {
		return err
	}
	if err := s.chooseVolumes(c.Context(), c.key, req.Volumes, &opts); err != nil {
		return err
	}
	if err := s.checkSecretsExist(c.Context(), c.key, req.Network.Rules); err != nil {
		return err
	}
	if err := s.chooseBuilt(c.Context(), c.key, &opts); err != nil {
		return err
	}
	if plan.Size(len(opts.encode())) > maxOptions {
		return invalid("metadata and envVars together take more than the limit of %s: pass large input in a file", maxOptions)
	}
	spec, err := s.specFor(c.key, opts)
	if err != nil {
		return err
	}
	box, err := s.createOnce(c.key, opts, func() (*sandbox, error) {
		if opts.Built != nil {
			return s.startBuilt(c.Context(), c.key, spec, opts, req.Timeout)
		}
		return s.takeOrStart(c.Context(), c.key, spec, opts, req.Timeout)
	})
	if errors.Is(err, wire.NotFound) && snapshotIDSyntax.MatchString(opts.Template) {
		return errNoSnapshot
	}
	if err != nil {
		return err
	}
	return c.reply(http.StatusCreated, s.access(c.key, box))
}

// createOnce calls create, unless the request repeats one whose sandbox is starting or running.
func (s *Server) createOnce(key *apikey.Key, opts options, create func() (*sandbox, error)) (*sandbox, error) {
	if opts.IdempotencyKey == "" {
		return create()
	}
	result, err, _ := s.creates.Do(key.Name+" "+opts.IdempotencyKey, func() (any, error) {
		for _, box := range s.index.ownedBy(key) {
			if box.IdempotencyKey == opts.IdempotencyKey {
				return box, nil
			}
		}
		return create()
	})
	if err != nil {
		return nil, err
	}
	box := result.(*sandbox)
	if box.RequestDigest != opts.RequestDigest {
		return nil, errorf(http.StatusConflict, "that Idempotency-Key came before with another request")
	}
	return box, nil
}

// takeOrStart assigns a warm sandbox to a key, or else a new sandbox, within the key's quota.
func (s *Server) takeOrStart(ctx context.Context, key *apikey.Key, spec client.Spec, opts options, timeout seconds) (box *sandbox, err error) {
	if err := s.reserve(ctx, key, 1); err != nil {
		return nil, err
	}
	defer func() { s.endReservation(key, box) }()

	pool := s.pools[s.poolID(spec.Request)]
	if err := s.checkPolicy(ctx, pool); err != nil {
		return nil, err
	}
	if len(opts.Restrictions.Network.Rules) > 0 { // a warm sandbox is not the key's until it is too late to refuse them
		return s.startOwned(ctx, key, spec, opts, timeout)
	}
	for ctx.Err() == nil {
		handle := pool.take(func(s warmSandbox) bool { return !timeout.exceeds(time.Until(s.deadline)) })
		if handle == nil {
			return s.startOwned(ctx, key, spec, opts, timeout)
		}
		if box, err := assign(ctx, handle, key, opts, timeout, true); err == nil {
			return box, nil
		}
		go s.discardWarm(ctx, handle)
	}
	return nil, context.Cause(ctx)
}
