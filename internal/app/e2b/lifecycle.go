package e2b

import (
	"context"
	"errors"
	"math"
	"net/http"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/app/e2b/envd"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// An identity starts each answer about a sandbox.
type identity struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	Alias       string `json:"alias"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
	Domain      string `json:"domain,omitempty"`
}

func (s *Server) identity(box *sandbox) identity {
	return identity{box.Name, box.Template, box.Template, "paddock", envd.Version, s.Domain}
}

// An access is all that a caller needs to use a sandbox.
type access struct {
	identity
	EnvdAccessToken    string `json:"envdAccessToken"`
	TrafficAccessToken string `json:"trafficAccessToken"`
}

func (s *Server) access(key *apikey.Key, box *sandbox) access {
	return access{s.identity(box), accessToken(key, box.Name), trafficToken(key, box.Name)}
}

// The tokens are derived from the key, so none is stored, and removing a key revokes them.
func accessToken(key *apikey.Key, id string) string  { return key.Token("envd " + id) }
func trafficToken(key *apikey.Key, id string) string { return key.Token("traffic " + id) }

type detail struct {
	identity
	State      control.Status    `json:"state"`
	StartedAt  time.Time         `json:"startedAt"`
	EndAt      time.Time         `json:"endAt"`
	CPUCount   int               `json:"cpuCount"`
	MemoryMB   plan.Size         `json:"memoryMB"`
	DiskSizeMB plan.Size         `json:"diskSizeMB"`
	Metadata   map[string]string `json:"metadata,omitempty"`
	Internet   *bool             `json:"allowInternetAccess,omitempty"`
	Lifecycle  lifecycle         `json:"lifecycle"`
	// The SDKs need these two, even as null.
	PausedRetention *int       `json:"pausedRetentionSeconds"`
	ExpiresAt       *time.Time `json:"expiresAt"`
}

type lifecycle struct {
	AutoResume bool   `json:"autoResume"`
	OnTimeout  string `json:"onTimeout"`
}

func (s *Server) detail(ctx context.Context, box *sandbox) (detail, error) {
	d, err := box.Describe(ctx)
	limits := d.Plan.Limits
	out := detail{
		identity: s.identity(box), State: control.Running, StartedAt: box.AssignedAt, EndAt: d.ExpiresAt,
		CPUCount: cpuCount(limits), MemoryMB: limits.Memory / plan.MiB, DiskSizeMB: limits.Disk / plan.MiB,
		Metadata: box.Metadata, Internet: box.Restrictions.Internet, Lifecycle: lifecycle{true, "kill"},
	}
	if box.AutoPause {
		out.Lifecycle.OnTimeout = "pause"
	}
	if d.Status == control.Paused {
		out.State, out.ExpiresAt = control.Paused, &d.Deadline
	}
	return out, err
}

func cpuCount(limits plan.Limits) int { return int(math.Ceil(limits.CPUs)) }

func (s *Server) get(c *call, box *sandbox) error {
	d, err := s.detail(c.Context(), box)
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, struct {
		detail
		EnvdAccessToken string `json:"envdAccessToken"`
	}{d, accessToken(c.key, box.Name)})
}

func (s *Server) kill(c *call, box *sandbox) error {
	// Answer 404 if it has ended. One that does not answer must still be stopped.
	ctx, cancel := context.WithTimeout(c.Context(), queryTimeout)
	defer cancel()
	if _, err := box.Describe(ctx); errors.Is(err, wire.Ended) {
		return err
	}
	if err := box.Stop(c.Context(), 0); err != nil {
		return err
	}
	s.index.remove(box)
	s.Log.Info("killed", "sandbox", box.Name, "key", c.key.Name)
	return c.reply(http.StatusNoContent, nil)
}

// setExpiry gives a sandbox a time to live, and returns how it was before.
func setExpiry(ctx context.Context, box *sandbox, timeout seconds, extend bool) (control.Description, error) {
	d, err := box.Describe(ctx)
	if err != nil {
		return d, err
	}
	if left := time.Until(d.Deadline); timeout.exceeds(left) {
		return d, errTooLong(left)
	}
	_, err = box.Amend(ctx, control.Amendment{Expiry: &control.Expiry{After: timeout.duration(), Pause: box.AutoPause, Extend: extend}})
	return d, err
}

func (s *Server) setTimeout(c *call, box *sandbox) error {
	var req struct {
		Timeout *seconds `json:"timeout"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	if req.Timeout == nil {
		return invalid("timeout is required")
	}
	if _, err := setExpiry(c.Context(), box, *req.Timeout, false); err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

func (s *Server) connect(c *call, box *sandbox) error {
	req := struct {
		Timeout seconds `json:"timeout"`
		Memory  *bool   `json:"memory"`
	}{Timeout: defaultTimeout}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	if isFalse(req.Memory) {
		return errKeepsMemory
	}
	before, err := setExpiry(c.Context(), box, req.Timeout, true)
	if err != nil {
		return err
	}
	if before.Status != control.Paused {
		return c.reply(http.StatusOK, s.access(c.key, box))
	}
	if err := box.Resume(c.Context()); err != nil {
		return err
	}
	return c.reply(http.StatusCreated, s.access(c.key, box))
}

func (s *Server) pause(c *call, box *sandbox) error {
	var req struct {
		Memory *bool `json:"memory"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	if isFalse(req.Memory) {
		return errKeepsMemory
	}
	d, err := box.Describe(c.Context())
	if err != nil {
		return err
	}
	if d.Status == control.Paused {
		return errorf(http.StatusConflict, "the sandbox is paused already")
	}
	if _, err := box.Amend(c.Context(), control.Amendment{DeferExpiryWhilePaused: true}); err != nil {
		return err
	}
	if err := box.Pause(c.Context(), false); err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}
