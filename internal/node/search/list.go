package search

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const (
	// supervisorTimeout is how long one supervisor may take to describe its sandbox.
	supervisorTimeout = 3 * time.Second
	// parallelSupervisors is how many are asked at a time.
	parallelSupervisors = 32
)

// List says what each of the sandboxes is doing, and leaves out those that have ended.
func (s *Searcher) List(ctx context.Context, boxes []*sandbox.Sandbox) []records.Live {
	defer s.forgetEnded()
	all := make([]records.Live, len(boxes))
	var group errgroup.Group
	group.SetLimit(parallelSupervisors)
	for i, box := range boxes {
		group.Go(func() error {
			all[i] = s.live(ctx, box)
			return nil
		})
	}
	_ = group.Wait() // none fails
	return slices.DeleteFunc(all, func(l records.Live) bool { return l.ID == "" })
}

// live returns the zero value for a sandbox that has ended.
func (s *Searcher) live(ctx context.Context, box *sandbox.Sandbox) records.Live {
	manifest := box.Manifest()
	live := records.Live{
		ID: box.ID(), Alloc: manifest.Labels[record.LabelAlloc], Task: manifest.Labels[record.LabelTask],
		Image: manifest.Plan.Image, Labels: withoutPrivate(manifest.Labels), IsSetup: manifest.Role == sandbox.Setup || manifest.Role == sandbox.Resolver,
		State: records.State{Status: control.Unknown, Isolation: manifest.Plan.Isolation},
	}
	if err := askSupervisor(ctx, box, &live); err != nil && !box.Alive() {
		return records.Live{}
	}
	a := activity{running: true, result: new(record.Result)}
	s.tail(box.RecordDir()).read(box.RecordDir(), &a)
	var totals matcher
	for _, c := range a.Contacts {
		totals.add(c)
	}
	live.Denied, live.Models = totals.Denied, totals.Models
	return live
}

func askSupervisor(ctx context.Context, box *sandbox.Sandbox, live *records.Live) error {
	ctx, cancel := context.WithTimeout(ctx, supervisorTimeout)
	defer cancel()
	return box.Connect(func(conn *wire.Client) error {
		d, err := control.Describe.Call(ctx, conn, wire.None{})
		if err != nil {
			return err
		}
		live.State, live.Labels = records.StateOf(d), withoutPrivate(d.Labels)
		return live.AskMore(ctx, conn)
	})
}

// currentLabels returns those that a running sandbox has now. With an error it returns those that it started with.
func currentLabels(ctx context.Context, box *sandbox.Sandbox) (map[string]string, error) {
	ctx, cancel := context.WithTimeout(ctx, supervisorTimeout)
	defer cancel()
	labels := box.Labels()
	err := box.Connect(func(conn *wire.Client) error {
		d, err := control.Describe.Call(ctx, conn, wire.None{})
		if err == nil {
			labels = d.Labels
		}
		return err
	})
	if errors.Is(err, sandbox.ErrEnded) { // it is about to be sealed
		err = nil
	}
	return withoutPrivate(labels), err
}
