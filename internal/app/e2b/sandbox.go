package e2b

import (
	"context"
	"math"
	"net/http"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/app/e2b/envd"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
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

func (s *Server) identity(t *tenancy) identity {
	return identity{t.id(), t.Template, t.Template, "paddock", envd.Version, s.Domain}
}

// An access is all that a caller needs to use a sandbox.
type access struct {
	identity
	EnvdAccessToken    string `json:"envdAccessToken"`
	TrafficAccessToken string `json:"trafficAccessToken"`
}

func (s *Server) access(key *apikey.Key, t *tenancy) access {
	return access{s.identity(t), accessToken(key, t.id()), trafficToken(key, t.id())}
}

// The tokens are derived, so that none is stored, and a key that goes takes them along.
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

func (s *Server) detail(ctx context.Context, t *tenancy) (detail, error) {
	d, err := t.box.Describe(ctx)
	limits := d.Plan.Limits
	out := detail{
		identity: s.identity(t), State: control.Running, StartedAt: t.Since, EndAt: d.ExpiresAt,
		CPUCount: cpuCount(limits), MemoryMB: limits.Memory / plan.MiB, DiskSizeMB: limits.Disk / plan.MiB,
		Metadata: t.Metadata, Internet: t.Narrowing.Internet, Lifecycle: lifecycle{true, "kill"},
	}
	if t.AutoPause {
		out.Lifecycle.OnTimeout = "pause"
	}
	if d.Status == control.Paused {
		out.State, out.ExpiresAt = control.Paused, &d.Deadline
	}
	return out, err
}

func cpuCount(limits plan.Limits) int { return int(math.Ceil(limits.CPUs)) }

func (s *Server) get(c *call, t *tenancy) error {
	d, err := s.detail(c.Context(), t)
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, struct {
		detail
		EnvdAccessToken string `json:"envdAccessToken"`
	}{d, accessToken(c.key, t.id())})
}

func (s *Server) kill(c *call, t *tenancy) error {
	// One that cannot be reached must still be stopped.
	asking, cancel := context.WithTimeout(c.Context(), inquiryTimeout)
	defer cancel()
	if _, err := t.box.Describe(asking); hasEnded(err) {
		return err
	}
	if err := t.box.Stop(c.Context(), 0); err != nil {
		return err
	}
	s.roster.drop(t)
	s.Log.Info("killed", "sandbox", t.id(), "key", c.key.Name)
	return c.reply(http.StatusNoContent, nil)
}

// expire gives a sandbox a time to live, and returns how it was before.
func (s *Server) expire(ctx context.Context, t *tenancy, timeout *seconds, extend bool) (control.Description, error) {
	ttl, err := timeout.duration()
	if err != nil {
		return control.Description{}, err
	}
	d, err := t.box.Describe(ctx)
	if err != nil {
		return d, err
	}
	if left := time.Until(d.Deadline); timeout.exceeds(left) {
		return d, errTooLong(left)
	}
	_, err = t.box.Amend(ctx, control.Amendment{Expiry: &control.Expiry{After: ttl, Pause: t.AutoPause, Extend: extend}})
	return d, err
}

func (s *Server) setTimeout(c *call, t *tenancy) error {
	var req struct {
		Timeout *seconds `json:"timeout"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	} else if req.Timeout == nil {
		return invalid("timeout is required")
	}
	if _, err := s.expire(c.Context(), t, req.Timeout, false); err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

var errKeepsMemory = invalid("dropping a paused sandbox's memory is not supported: take a snapshot without memory, and create a sandbox from that")

func (s *Server) connect(c *call, t *tenancy) error {
	var req struct {
		Timeout *seconds `json:"timeout"`
		Memory  *bool    `json:"memory"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	} else if isFalse(req.Memory) {
		return errKeepsMemory
	}
	before, err := s.expire(c.Context(), t, req.Timeout, true)
	if err != nil {
		return err
	}
	if before.Status != control.Paused {
		return c.reply(http.StatusOK, s.access(c.key, t))
	}
	if err := t.box.Resume(c.Context()); err != nil {
		return err
	}
	return c.reply(http.StatusCreated, s.access(c.key, t))
}

func (s *Server) pause(c *call, t *tenancy) error {
	var req struct {
		Memory *bool `json:"memory"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	} else if isFalse(req.Memory) {
		return errKeepsMemory
	}
	d, err := t.box.Amend(c.Context(), control.Amendment{Hold: true})
	if err != nil {
		return err
	} else if d.Status == control.Paused {
		return refuse(http.StatusConflict, "the sandbox is paused already")
	}
	if err := t.box.Pause(c.Context(), false); err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}
