package e2b

import (
	"net/http"
	"sync"
)

const maxForks = 100

type forkResult struct {
	Sandbox *access   `json:"sandbox,omitempty"`
	Error   *apiError `json:"error,omitempty"`
}

// fork starts copies of a sandbox, with its options. Each succeeds or fails by itself.
func (s *Server) fork(c *call, parent *sandbox) error {
	req := struct {
		Timeout seconds `json:"timeout"`
		Count   int     `json:"count"`
	}{Timeout: defaultTimeout, Count: 1}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	if req.Count < 1 || req.Count > maxForks {
		return invalid("count takes a number from 1 to %d", maxForks)
	}
	ctx, opts := c.Context(), parent.options
	opts.IdempotencyKey = ""
	spec, err := s.specFor(c.key, opts)
	if err != nil {
		return err
	}
	if err := s.reserve(ctx, c.key, req.Count); err != nil {
		return err
	}
	point, removePoint, err := parent.ForkPoint(ctx, false)
	if err != nil {
		for range req.Count {
			s.endReservation(c.key, nil)
		}
		return err
	}
	defer removePoint()
	spec.Node, spec.Spec = parent.Node, fromSnapshot(spec.Spec, point)

	results := make([]forkResult, req.Count)
	var forks sync.WaitGroup
	for i := range results {
		forks.Go(func() {
			box, err := s.startOwned(ctx, c.key, spec, opts, req.Timeout)
			s.endReservation(c.key, box)
			if err != nil {
				results[i].Error = toAPIError(err)
				return
			}
			results[i].Sandbox = new(s.access(c.key, box))
		})
	}
	forks.Wait()
	return c.reply(http.StatusCreated, results)
}
