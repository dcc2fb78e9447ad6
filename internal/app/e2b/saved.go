package e2b

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A paused sandbox has a snapshot, which outlasts it if it ends at its limits.paused or with
// its host. To its owner it is still paused, and a new sandbox takes its place and its ID.

const (
	// endTimeout is how long a saved sandbox may take to end, and endPoll how often it is looked at.
	endTimeout = time.Minute
	endPoll    = 250 * time.Millisecond
	// reviveTimeout bounds the start of the sandbox that takes its place.
	reviveTimeout = 10 * time.Minute
)

// A savedSandbox is a paused sandbox of a key, as its snapshot has it.
type savedSandbox struct {
	*sandbox // whose handle has only its names
	stored   client.Saved
	nodes    []string // all that have a copy
}

func nodesOf(saved []*savedSandbox) (nodes []string) {
	for _, box := range saved {
		nodes = append(nodes, box.nodes...)
	}
	return nodes
}

// ended returns a key's saved sandboxes that are not known to have a supervisor.
func (x *index) ended(key *apikey.Key) []*savedSandbox {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.endedLocked(key)
}

func (x *index) endedLocked(key *apikey.Key) []*savedSandbox {
	return slices.DeleteFunc(slices.Clone(x.saved[key.Namespace]), func(box *savedSandbox) bool {
		return !box.belongsTo(key) || x.byName[indexKey{box.Namespace, box.Name}] != nil
	})
}

// allOf returns a key's sandboxes, whether they have a supervisor or are only saved.
func (x *index) allOf(key *apikey.Key) (boxes []*sandbox) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, box := range x.byName {
		if box.belongsTo(key) {
			boxes = append(boxes, box)
		}
	}
	for _, saved := range x.endedLocked(key) {
		boxes = append(boxes, saved.sandbox)
	}
	return boxes
}

// known returns a key's sandbox, whether it has a supervisor or is only saved, or nil.
func (x *index) known(key *apikey.Key, id string) *sandbox {
	if box := x.get(key.Namespace, id); box != nil && box.belongsTo(key) {
		return box
	}
	if saved := named(x.ended(key), key, id); saved != nil {
		return saved.sandbox
	}
	return nil
}

// named returns the one of saved that a key has under an ID, or nil.
func named(saved []*savedSandbox, key *apikey.Key, id string) *savedSandbox {
	if i := slices.IndexFunc(saved, func(box *savedSandbox) bool { return box.Name == id && box.belongsTo(key) }); i >= 0 {
		return saved[i]
	}
	return nil
}

func (x *index) setSaved(namespace string, saved []*savedSandbox) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.saved[namespace] = saved
}

func (x *index) removeSaved(box *sandbox) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.saved[box.Namespace] = slices.DeleteFunc(slices.Clone(x.saved[box.Namespace]), func(other *savedSandbox) bool { return other.Name == box.Name })
}

// listSaved returns a namespace's saved sandboxes, and puts them in the index. If some cannot
// be read, it returns the others with the error. One that is not on a node of recheck may have
// been removed since.
func (s *Server) listSaved(ctx context.Context, namespace string, recheck ...string) (saved []*savedSandbox, err error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	copies, err := s.Client.RecentSaved(ctx, namespace, recheck...)
	slices.SortFunc(copies, func(a, b client.Saved) int { return b.SavedAt.Compare(a.SavedAt) })
	listed := map[string]*savedSandbox{}
	for _, c := range copies {
		box := fromLabels(nil, c.Labels)
		if box == nil {
			continue
		}
		if listed[box.SandboxID] == nil {
			box.Sandbox = s.Client.Sandbox(client.Info{Name: box.SandboxID, Namespace: namespace, Node: c.Node})
			listed[box.Name] = &savedSandbox{sandbox: box, stored: c}
			saved = append(saved, listed[box.Name])
		}
		latest := listed[box.SandboxID]
		latest.nodes = append(latest.nodes, c.Node)
	}
	s.index.setSaved(namespace, saved)
	return saved, err
}

// loadSaved is listSaved for a caller that can do without those of a node that does not answer.
func (s *Server) loadSaved(ctx context.Context, namespace string, recheck ...string) []*savedSandbox {
	saved, err := s.listSaved(ctx, namespace, recheck...)
	if err != nil && ctx.Err() == nil {
		s.Log.Warn("saved sandboxes cannot all be listed", "namespace", namespace, "error", err)
	}
	return saved
}

// findSaved asks the node where the sandbox last ran, and any that is known to have a copy.
func (s *Server) findSaved(ctx context.Context, key *apikey.Key, id string) (*savedSandbox, error) {
	var asked []string
	last, _, err := s.Client.Named(ctx, key.Namespace, id)
	if err == nil {
		asked = append(asked, last.Node)
	}
	saved, err := s.listSaved(ctx, key.Namespace, asked...)
	box := named(saved, key, id)
	if box != nil && slices.ContainsFunc(box.nodes, func(node string) bool { return node != "" && !slices.Contains(asked, node) }) {
		saved, err = s.listSaved(ctx, key.Namespace, box.nodes...)
		box = named(saved, key, id)
	}
	if box != nil {
		return box, nil
	}
	if err != nil {
		return nil, errorf(http.StatusNotFound, "%s; or it is saved on a node that does not answer", errNotFound.Message)
	}
	return nil, errNotFound
}

// useLive calls do with a key's sandbox, unless that is known to have ended.
func (s *Server) useLive(ctx context.Context, key *apikey.Key, id string, do func(*sandbox) error) error {
	box, err := s.find(ctx, key, id)
	if err != nil {
		return err
	}
	err = s.restoreHeaders(ctx, key, box)
	if err == nil {
		err = do(box)
	}
	if errors.Is(err, wire.Ended) {
		s.index.remove(box)
	}
	return err
}

// restoreHeaders gives a sandbox that has moved the headers of its rules again, once, since
// they hold secrets and so stayed behind.
func (s *Server) restoreHeaders(ctx context.Context, key *apikey.Key, box *sandbox) error {
	rules := box.Restrictions.Network.Rules
	if len(rules) == 0 || box.lacksHeaders == nil || !box.lacksHeaders.Load() {
		return nil
	}
	err := s.setHeaders(ctx, key, box.Sandbox, rules)
	if err == nil {
		box.lacksHeaders.Store(false)
	} else if !errors.Is(err, wire.Ended) { // as when a secret is gone, which must not keep its owner out
		s.Log.Warn("a sandbox that has moved cannot be given its headers", "sandbox", box.Name, "error", err)
		return nil
	}
	return err
}

// isGone reports whether err says that no sandbox of the key's runs under an ID.
func isGone(err error) bool { return err != nil && toAPIError(err) == errNotFound }

// use calls live with a key's sandbox, or saved if only its snapshot is left.
func (s *Server) use(ctx context.Context, key *apikey.Key, id string, live func(*sandbox) error, saved func(*savedSandbox) error) error {
	if err := s.useLive(ctx, key, id, live); !isGone(err) {
		return err
	}
	found, findErr := s.findSaved(ctx, key, id)
	// Another request may have started it again, before or during that search.
	if err := s.useLive(ctx, key, id, live); !isGone(err) {
		return err
	}
	if findErr != nil {
		return findErr
	}
	return saved(found)
}

// useAwake calls do with a key's sandbox, which it first resumes, or starts again if only its snapshot is left.
func (s *Server) useAwake(ctx context.Context, key *apikey.Key, id string, do func(*sandbox) error) error {
	return s.use(ctx, key, id, func(box *sandbox) error {
		if err := box.wake(ctx); err != nil {
			return err
		}
		return do(box)
	}, func(saved *savedSandbox) error {
		box, err := s.revive(ctx, key, saved, defaultTimeout, true)
		if err != nil {
			return err
		}
		return do(box)
	})
}

// revive returns the sandbox that goes on from a saved one. Requests that come together share
// one start, which has the timeout of the first, and goes on if that caller leaves.
func (s *Server) revive(ctx context.Context, key *apikey.Key, saved *savedSandbox, timeout seconds, withMemory bool) (*sandbox, error) {
	if left := saved.stored.Limits.Timeout; timeout.exceeds(left) {
		return nil, errTooLong(left)
	}
	spec, err := s.specToRevive(key, saved, withMemory)
	if err != nil {
		return nil, err
	}
	result, err, _ := s.revivals.Do(saved.Namespace+" "+saved.Name, func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reviveTimeout)
		defer cancel()
		return s.replaceSaved(ctx, key, saved, spec, timeout)
	})
	if err != nil {
		return nil, err
	}
	return result.(*sandbox), nil
}

// replaceSaved starts a sandbox in the place of a saved one, unless another server does so first.
func (s *Server) replaceSaved(ctx context.Context, key *apikey.Key, saved *savedSandbox, spec client.Spec, timeout seconds) (*sandbox, error) {
	for {
		if box, err := s.awaitEnd(ctx, key, saved); box != nil || err != nil {
			return box, err
		}
		box, err := s.startOwned(ctx, key, spec, saved.options, timeout)
		switch {
		case err == nil:
			s.index.add(box)
			s.index.removeSaved(box)
			s.Log.Info("resumed from its snapshot", "sandbox", box.Name, "key", key.Name)
			return box, nil
		case errors.Is(err, wire.Exists) && ctx.Err() == nil: // another server is starting it
			time.Sleep(endPoll)
			continue
		}
		if _, findErr := s.findSaved(ctx, key, saved.Name); findErr != nil {
			return s.find(ctx, key, saved.Name) // it has been killed, or started by another server
		}
		if !spec.Spec.SnapshotDiskOnly {
			err = fmt.Errorf("%w; to go on from its files alone, connect with memory set to false", err)
		}
		return nil, fmt.Errorf("the sandbox is saved, but cannot be resumed: %w", err)
	}
}

// specToRevive asks for what the sandbox's template gives now, with the time that it had left.
func (s *Server) specToRevive(key *apikey.Key, saved *savedSandbox, withMemory bool) (client.Spec, error) {
	spec, err := s.specFor(key, saved.options)
	if err != nil {
		return spec, err
	}
	volumes := spec.Spec.Volumes
	spec.Name, spec.Node, spec.Spec = saved.Name, saved.Node, fromSnapshot(spec.Spec, saved.stored.Snapshot)
	spec.Spec.Workspace, spec.Spec.Inputs = nil, nil // which would replace the work
	if saved.stored.HasMemory && withMemory {
		spec.Spec.Entrypoint, spec.Spec.Command, spec.Spec.Args = nil, "", nil // the template's is in the memory
	} else {
		spec.Spec.SnapshotDiskOnly, spec.Spec.Volumes = true, volumes
	}
	var limits policy.LimitsSpec
	if spec.Spec.Limits != nil {
		limits = *spec.Spec.Limits
	}
	limits.Timeout, spec.Spec.Limits = plan.FormatDuration(saved.stored.Limits.Timeout.Truncate(time.Millisecond)), &limits
	return spec, nil
}

// saveAndEnd leaves only a sandbox's snapshot, which has no memory unless it was saved already.
func (s *Server) saveAndEnd(ctx context.Context, key *apikey.Key, box *sandbox) error {
	if err := box.SaveAndEnd(ctx); err != nil {
		return err
	}
	saved, err := s.findSaved(ctx, key, box.Name)
	if isGone(err) {
		return nil // another request has resumed or killed it already
	}
	if err != nil {
		return err
	}
	successor, err := s.awaitEnd(ctx, key, saved)
	if err == nil && successor == nil {
		s.index.remove(box)
	}
	return err
}

// awaitEnd waits until no sandbox has the ID of a saved one, whose own may be just ending. If
// another has taken its place meanwhile, it returns that.
func (s *Server) awaitEnd(ctx context.Context, key *apikey.Key, saved *savedSandbox) (*sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	for {
		handle, live, err := s.Client.Named(ctx, saved.Namespace, saved.Name)
		if errors.Is(err, client.ErrNotFound) || err == nil && !live {
			return nil, nil
		}
		if err != nil {
			return nil, err
		}
		if d, err := handle.Describe(ctx); err == nil && d.CreatedAt.After(saved.stored.SavedAt) {
			if box := fromLabels(handle, d.Labels); box != nil && box.belongsTo(key) {
				s.index.add(box)
				return box, nil
			}
		}
		if !sleep(ctx, nil, endPoll) {
			return nil, errorf(http.StatusServiceUnavailable, "the sandbox is saved, and cannot be resumed until it has finished ending: try again")
		}
	}
}

func (s *Server) removeSaved(ctx context.Context, saved *savedSandbox) error {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := s.Client.RemoveSaved(ctx, saved.stored); err != nil {
		return err
	}
	s.index.removeSaved(saved.sandbox)
	return nil
}
