package e2b

import (
	"context"
	"errors"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
)

const (
	// noTemplate stands for the template of a sandbox that was made from an image.
	noTemplate = "_"
	// maxSnapshotName is what the other parts leave of a name in the store.
	maxSnapshotName = 48
)

// A snapshotID identifies a snapshot in E2B's API. All but the node is also its name in that
// node's store, so a server needs to keep nothing.
type snapshotID struct {
	owner, source, template, name, nonce string

	node      string
	createdAt time.Time
}

var (
	snapshotIDSyntax   = regexp.MustCompile(`^e2b\.(\w+)\.(\w+)\.([\w-]+)\.([\w-]*)\.(\w+)(?::([0-9a-f-]+))?$`)
	snapshotNameSyntax = regexp.MustCompile(`^[\w-]*$`)
)

// ownerTag stands for a key in a snapshot's ID.
func ownerTag(key *apikey.Key) string { return digest([]byte(key.Name))[:12] }

func parseSnapshotID(id string) (snapshotID, bool) {
	m := snapshotIDSyntax.FindStringSubmatch(id)
	if m == nil {
		return snapshotID{}, false
	}
	return snapshotID{owner: m[1], source: m[2], template: m[3], name: m[4], nonce: m[5], node: m[6]}, true
}

func (s snapshotID) storeName() string {
	return strings.Join([]string{"e2b", s.owner, s.source, s.template, s.name, s.nonce}, ".")
}

func (s snapshotID) id() string { return strings.TrimSuffix(s.storeName()+":"+s.node, ":") }

type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`

	createdAt time.Time
}

func (s snapshotID) info() snapshotInfo {
	return snapshotInfo{s.id(), append([]string{}, strings.Fields(s.name)...), s.createdAt}
}

// storedSnapshots returns the snapshots in the key's namespace, and their node. On a cluster
// a node's store can be reached only through a sandbox, which source names.
func (s *Server) storedSnapshots(ctx context.Context, key *apikey.Key, source string) (node string, stored []control.SnapshotSummary, err error) {
	if store := s.Client.SnapshotStore(); store != nil {
		stored, err = store.Snapshots(key.Namespace)
		return "", stored, err
	}
	if source == "" {
		return "", nil, errorf(http.StatusNotImplemented, "listing the snapshots of a whole cluster is not supported: name a sandbox that has not ended")
	}
	box, err := s.find(ctx, key, source)
	if err != nil {
		return "", nil, err
	}
	stored, err = box.Snapshots(ctx)
	return box.Node, stored, err
}

// removeSnapshot goes through a sandbox on a cluster, and starts one if the namespace has none
// on the snapshot's node.
func (s *Server) removeSnapshot(ctx context.Context, key *apikey.Key, snap snapshotID) error {
	if store := s.Client.SnapshotStore(); store != nil {
		return store.RemoveSnapshot(ctx, key.Namespace, snap.storeName())
	}
	for _, box := range s.index.filter(func(box *sandbox) bool { return box.Namespace == key.Namespace && box.Node == snap.node }) {
		if err := box.RemoveSnapshot(ctx, snap.storeName()); !errors.Is(err, wire.Ended) {
			return err
		}
	}
	spec, err := s.specFor(key, options{Template: snap.id(), Restrictions: restrictions{Internet: new(false)}})
	if err != nil {
		return err
	}
	spec.Spec.Entrypoint, spec.Spec.Command, spec.Spec.Args, spec.Spec.SnapshotDiskOnly = nil, "", nil, true
	if err := s.reserve(ctx, key, 1); err != nil {
		return err
	}
	defer s.endReservation(key, nil)
	return s.startFor(ctx, key, spec, func(box *client.Sandbox) error {
		defer s.removeUnused(ctx, box)
		return box.RemoveSnapshot(ctx, snap.storeName())
	})
}

// findSnapshot reports whether what a caller gave as a template is the ID of one of its
// snapshots. A name would not do for that, since a later snapshot could take it.
func findSnapshot(key *apikey.Key, id string) (snapshotID, bool, error) {
	snap, ok := parseSnapshotID(id)
	if ok && snap.owner != ownerTag(key) {
		return snapshotID{}, false, errNoSnapshot
	}
	return snap, ok, nil
}

// fromSnapshot returns a spec that starts from a snapshot of a sandbox with the given spec.
func fromSnapshot(spec policy.Spec, name string) policy.Spec {
	spec.Snapshot, spec.SnapshotDiskOnly, spec.Image, spec.Setup, spec.Volumes = name, false, "", nil, nil
	return spec
}

func (s *Server) snapshot(c *call, box *sandbox) error {
	var req struct {
		Name   string `json:"name"`
		Memory *bool  `json:"memory"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	if len(req.Name) > maxSnapshotName || !snapshotNameSyntax.MatchString(req.Name) {
		return invalid("a snapshot's name takes up to %d letters, digits, - and _", maxSnapshotName)
	}
	snap := snapshotID{owner: ownerTag(c.key), source: box.Name, template: box.Template, name: req.Name, nonce: client.NewName()[:6], node: box.Node}
	if parent, ok := parseSnapshotID(box.Template); ok {
		snap.template = parent.template
	} else if box.Built != nil {
		snap.template = box.Built.snapshotTemplate()
	} else if isImage(box.Template) {
		snap.template = noTemplate
	}
	release, err := s.reserveSnapshot(c.Context(), c.key, box)
	if err != nil {
		return err
	}
	defer release()
	if _, err := box.Snapshot(c.Context(), control.SnapshotRequest{Name: snap.storeName(), DiskOnly: isFalse(req.Memory)}); err != nil {
		return err
	}
	return c.reply(http.StatusCreated, snap.info())
}

// reserveSnapshot holds a place among a key's snapshots on box's node. The store's own quota
// is a whole namespace's, and there is none without a policy.
func (s *Server) reserveSnapshot(ctx context.Context, key *apikey.Key, box *sandbox) (release func(), err error) {
	a := s.accounts[key.Name]
	a.mu.Lock()
	defer a.mu.Unlock()
	_, stored, err := s.storedSnapshots(ctx, key, box.Name)
	if err != nil {
		return nil, err
	}
	taken := a.saving
	for _, entry := range stored {
		if _, ours, _ := findSnapshot(key, entry.Name); ours {
			taken++
		}
	}
	if taken >= key.MaxSnapshots {
		return nil, errorf(http.StatusTooManyRequests, "this key may have %d snapshots on a node: delete one, or have the operator raise its max_snapshots", key.MaxSnapshots)
	}
	a.saving++
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.saving--
	}, nil
}

func (s *Server) listSnapshots(c *call) error {
	query := c.URL.Query()
	if err := onlyParameters(query, "sandboxID", "name", "limit", "nextToken"); err != nil {
		return err
	}
	source := query.Get("sandboxID")
	node, stored, err := s.storedSnapshots(c.Context(), c.key, source)
	if err != nil {
		return err
	}
	var found []snapshotInfo
	for _, entry := range stored {
		snap, ok, _ := findSnapshot(c.key, entry.Name)
		snap.node, snap.createdAt = node, entry.CreatedAt
		matchesSource := source == "" || source == snap.source
		if ok && matchesSource && slices.Contains([]string{"", snap.name, snap.id()}, query.Get("name")) {
			found = append(found, snap.info())
		}
	}
	return replyPage(c, found, func(i snapshotInfo) (time.Time, string) { return i.createdAt, i.SnapshotID })
}

func (s *Server) deleteSnapshot(c *call) error {
	snap, ok, err := findSnapshot(c.key, c.PathValue("id"))
	if _, isTemplate := s.template(c.key, c.PathValue("id")); isTemplate {
		return errorf(http.StatusForbidden, "only the operator can remove a template")
	}
	if !ok || err != nil {
		return errNoSnapshot
	}
	err = s.removeSnapshot(c.Context(), c.key, snap)
	if errors.Is(err, wire.NotFound) {
		return errNoSnapshot
	}
	if err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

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
	parent, err := parent.refreshed(c.Context())
	if err != nil {
		return err
	}
	ctx, opts := c.Context(), parent.options
	opts.IdempotencyKey, opts.Volumes = "", nil
	spec, err := s.specFor(c.key, opts)
	if err != nil {
		return err
	}
	if err := s.checkPolicy(ctx, nil); err != nil {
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
	spec.Spec.Workspace = nil // a fresh copy would replace the parent's work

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
