package client

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// statusTimeout is how long an overview waits for one supervisor.
	statusTimeout = 5 * time.Second
	// parallelStatuses is how many supervisors it asks at a time.
	parallelStatuses = 16
)

// Idle is the status of a batch's worker between two trials.
const Idle control.Status = "idle"

// A Status is a sandbox's line in a listing.
type Status struct {
	// Info's labels include those that were set after the start, if its node told of them.
	Info
	records.State
	// Uncounted says that only its supervisor was asked, which does not tell of spending or denials.
	Uncounted bool `json:"-"`
}

// StatusOf joins what a backend knows of a sandbox with what its node says.
func StatusOf(info Info, live records.Live) Status {
	labels := map[string]string{}
	maps.Copy(labels, info.Labels)
	maps.Copy(labels, live.Labels)
	info.Labels = labels
	return Status{Info: info, State: live.State}
}

// An Overview is every sandbox that has not ended, with what it is doing.
type Overview struct {
	// Sandboxes are oldest first.
	Sandboxes []Status
	// Gaps say why some have the status [control.Unknown].
	Gaps Gaps
}

// An Overseer is a backend that can say what its sandboxes are doing, without a connection to
// each. It leaves the status of any other empty.
type Overseer interface {
	Overview(ctx context.Context, namespace string) (Overview, error)
}

// Overview lists the sandboxes of a namespace or, if that is empty, of all. If some cannot be
// read, it returns the others with the error.
//
// On Nomad it takes one stream for each node that has a record server. It asks the supervisors
// of any other node one by one, and they do not say what they have spent or been denied.
func (c *Client) Overview(ctx context.Context, namespace string) (view Overview, err error) {
	if overseer, ok := c.backend.(Overseer); ok {
		view, err = overseer.Overview(ctx, namespace)
	} else {
		var infos []Info
		infos, err = c.backend.List(ctx, namespace)
		for _, info := range infos {
			view.Sandboxes = append(view.Sandboxes, Status{Info: info})
		}
	}

	// A client of its own keeps these connections apart from those that the caller is using.
	asker := c.Separate()
	defer asker.Close()
	var group errgroup.Group
	group.SetLimit(parallelStatuses)
	for i, s := range view.Sandboxes {
		if s.Status == "" {
			group.Go(func() error {
				view.Sandboxes[i].State, view.Sandboxes[i].Uncounted = asker.Sandbox(s.Info).state(ctx), true
				return nil
			})
		}
	}
	_ = group.Wait() // none fails
	view.Sandboxes = slices.DeleteFunc(view.Sandboxes, func(s Status) bool { return s.Status == "" })
	slices.SortFunc(view.Sandboxes, func(a, b Status) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.Ref(), b.Ref()))
	})
	return view, err
}

// state asks the supervisor, and hangs up. It returns the zero value if the sandbox has ended.
func (s *Sandbox) state(ctx context.Context) records.State {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	defer s.Disconnect()
	d, err := s.Describe(ctx)
	if errors.Is(err, wire.Ended) {
		return records.State{}
	} else if err != nil {
		return records.State{Status: control.Unknown}
	}
	state := records.StateOf(d)
	if conn, err := s.Connect(ctx); err == nil {
		_ = state.AskMore(ctx, conn) // its status is worth showing without the rest
	}
	return state
}
