package client

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// statusTimeout is how long Statuses waits for one supervisor.
	statusTimeout = 5 * time.Second
	// parallelStatuses is how many supervisors it asks at a time.
	parallelStatuses = 16
)

// A Status is a sandbox's line in a listing.
type Status struct {
	Info
	// Status is "unknown" if the supervisor did not answer.
	Status    control.Status `json:"status"`
	Isolation plan.Isolation `json:"isolation,omitempty"`
	ExpiresAt time.Time      `json:"expires_at,omitzero"`
}

// Statuses asks each sandbox's supervisor for its status, and leaves out those that have ended.
func Statuses(ctx context.Context, boxes []*Sandbox) []Status {
	statuses := make([]Status, len(boxes))
	var group errgroup.Group
	group.SetLimit(parallelStatuses)
	for i, box := range boxes {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, statusTimeout)
			defer cancel()
			defer box.Disconnect()
			if d, err := box.Describe(ctx); !errors.Is(err, wire.Ended) {
				statuses[i] = Status{box.Info, cmp.Or(d.Status, "unknown"), d.Plan.Isolation, d.ExpiresAt}
				if !d.Plan.Limits.HasTimeout() && d.ExpiresAt.Equal(d.Deadline) || d.Status == control.Quarantined {
					statuses[i].ExpiresAt = time.Time{}
				}
			}
			return nil
		})
	}
	_ = group.Wait()
	return slices.DeleteFunc(statuses, func(s Status) bool { return s.Status == "" })
}
