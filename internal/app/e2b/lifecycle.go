package e2b

import (
	"context"
	"errors"
	"math"
	"net/http"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/app/e2b/envd"
	"github.com/paddock-sandbox/paddock/internal/client"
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
	Volumes    []volumeMount     `json:"volumeMounts,omitempty"`
	Lifecycle  lifecycle         `json:"lifecycle"`
	// The SDKs need these two. They are null, since a paused sandbox is kept until it is killed.
	PausedRetention *int       `json:"pausedRetentionSeconds"`
	ExpiresAt       *time.Time `json:"expiresAt"`
}

type lifecycle struct {
	AutoResume bool   `json:"autoResume"`
	OnTimeout  string `json:"onTimeout"`
}

func (s *Server) detail(ctx context.Context, box *sandbox) (detail, error) {
	d, err := box.Describe(ctx)
	return s.detailOf(box, d.Plan.Limits, d.Status, d.ExpiresAt), err
}

func (s *Server) savedDetail(box *savedSandbox) detail {
	return s.detailOf(box.sandbox, box.stored.Limits, control.Paused, box.stored.SavedAt)
}

func (s *Server) detailOf(box *sandbox, limits plan.Limits, status control.Status, endAt time.Time) detail {
	out := detail{
		identity: s.identity(box), State: control.Running, StartedAt: box.AssignedAt, EndAt: endAt,
		CPUCount: cpuCount(limits), MemoryMB: limits.Memory / plan.MiB, DiskSizeMB: limits.Disk / plan.MiB,
		Metadata: box.Metadata, Volumes: box.Volumes, Internet: box.Restrictions.Internet, Lifecycle: lifecycle{true, "kill"},
	}
	if box.AutoPause {
		out.Lifecycle.OnTimeout = "pause"
	}
	if status == control.Paused || status == control.Quarantined {
		out.State = control.Paused
	}
	return out
}

func cpuCount(limits plan.Limits) int { return int(math.Ceil(limits.MaxCPUs())) }

func (s *Server) get(c *call) error {
	var d detail
	err := s.use(c.Context(), c.key, c.PathValue("id"), func(box *sandbox) (err error) {
		d, err = s.detail(c.Context(), box)
		return err
	}, func(saved *savedSandbox) error {
		d = s.savedDetail(saved)
		return nil
	})
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, struct {
		detail
		EnvdAccessToken string `json:"envdAccessToken"`
	}{d, accessToken(c.key, d.SandboxID)})
}

func (s *Server) kill(c *call) error {
	id := c.PathValue("id")
	killLive := func(box *sandbox) error { return s.killLive(c.Context(), c.key, box) }
	err := s.use(c.Context(), c.key, id, killLive, func(saved *savedSandbox) error {
		if err := s.removeSaved(c.Context(), saved); err != nil {
			return err
		}
		// None can take its place from now on, but one may have just done so.
		if err := s.useLive(c.Context(), c.key, id, killLive); !isGone(err) {
			return err
		}
		return nil
	})
	if err != nil {
		return err
	}
	s.Log.Info("killed", "sandbox", id, "key", c.key.Name)
	return c.reply(http.StatusNoContent, nil)
}

func (s *Server) killLive(ctx context.Context, key *apikey.Key, box *sandbox) error {
	// Answer 404 if it has ended. One that does not answer must still be stopped.
	queryCtx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	d, err := box.Describe(queryCtx)
	if errors.Is(err, wire.Ended) {
		return err
	}
	if err := box.Stop(ctx, 0); err != nil {
		return err
	}
	s.index.remove(box)
	s.index.removeSaved(box)
	if d.Status == control.Running {
		return nil
	}
	// A supervisor removes its own snapshot when it is killed, unless it was ending already.
	if saved, err := s.findSaved(ctx, key, box.Name); err == nil {
		return s.removeSaved(ctx, saved)
	}
	return nil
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
	return d, amendExpiry(ctx, box, timeout, extend)
}

func amendExpiry(ctx context.Context, box *sandbox, timeout seconds, extend bool) error {
	expiry := box.expiry(timeout)
	expiry.Extend = extend
	_, err := box.Amend(ctx, control.Amendment{Expiry: expiry})
	return err
}

// setTimeout wakes no sandbox, since one that is awake ends when its time is up.
func (s *Server) setTimeout(c *call) error {
	return s.use(c.Context(), c.key, c.PathValue("id"), func(box *sandbox) error { return setLiveTimeout(c, box) }, func(*savedSandbox) error {
		return errorf(http.StatusConflict, "the sandbox is paused, and kept until it is killed: give the timeout when you connect to it")
	})
}

func setLiveTimeout(c *call, box *sandbox) error {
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

func (s *Server) connect(c *call) error {
	req := struct {
		Timeout seconds `json:"timeout"`
		Memory  *bool   `json:"memory"`
	}{Timeout: defaultTimeout}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	return s.use(c.Context(), c.key, c.PathValue("id"), func(box *sandbox) error {
		return s.connectLive(c, box, req.Timeout, !isFalse(req.Memory))
	}, func(saved *savedSandbox) error {
		box, err := s.revive(c.Context(), c.key, saved, req.Timeout, !isFalse(req.Memory))
		if err != nil {
			return err
		}
		// Another request may have started it, with less time.
		if err := amendExpiry(c.Context(), box, req.Timeout, true); err != nil {
			return err
		}
		return c.reply(http.StatusCreated, s.access(c.key, box))
	})
}

func (s *Server) connectLive(c *call, box *sandbox, timeout seconds, withMemory bool) error {
	if !withMemory {
		d, err := box.Describe(c.Context())
		if err != nil {
			return err
		}
		if d.Status == control.Paused {
			if err := s.saveAndEnd(c.Context(), c.key, box); err != nil {
				return err
			}
			return client.ErrEnded // so the request goes to its snapshot
		}
	}
	before, err := setExpiry(c.Context(), box, timeout, true)
	if err != nil {
		return err
	}
	// Even one that is not paused is asked, since it may be waking only to end.
	if err := box.Resume(c.Context()); err != nil {
		return err
	}
	if before.Status != control.Paused {
		return c.reply(http.StatusOK, s.access(c.key, box))
	}
	return c.reply(http.StatusCreated, s.access(c.key, box))
}

var errPausedAlready = errorf(http.StatusConflict, "the sandbox is paused already")

func (s *Server) pause(c *call) error {
	var req struct {
		Memory *bool `json:"memory"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	return s.use(c.Context(), c.key, c.PathValue("id"), func(box *sandbox) error {
		before, err := box.Describe(c.Context())
		if err != nil {
			return err
		}
		// One that is paused for being idle has yet to be saved, and to have its clock stopped.
		if isFalse(req.Memory) && before.Status != control.Paused {
			err = s.saveAndEnd(c.Context(), c.key, box)
		} else {
			err = pauseToDisk(c.Context(), box, before)
		}
		if err != nil {
			return err
		}
		if before.Status == control.Paused {
			return errPausedAlready
		}
		return c.reply(http.StatusNoContent, nil)
	}, func(*savedSandbox) error { return errPausedAlready })
}

func pauseToDisk(ctx context.Context, box *sandbox, before control.Description) error {
	if before.Status != control.Paused {
		if _, err := box.Amend(ctx, control.Amendment{DeferExpiryWhilePaused: true}); err != nil {
			return err
		}
	}
	return box.Pause(ctx, true)
}
