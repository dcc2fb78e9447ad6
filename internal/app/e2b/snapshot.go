package e2b

import (
	"cmp"
	"context"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy"
)

const (
	// noTemplate stands for the template of a sandbox that was made from an image.
	noTemplate = "_"
	// maxSavedName is what the other parts leave of a name in the store.
	maxSavedName = 48
	maxForks     = 100
)

// A saved is a snapshot. Its name in its node's store says all that a server must know
// of it, and its ID is that name and the node.
type saved struct {
	owner, source, template, name, nonce string

	node      string
	createdAt time.Time
}

var (
	savedSyntax     = regexp.MustCompile(`^e2b\.(\w+)\.(\w+)\.([\w-]+)\.([\w-]*)\.(\w+)(?::([0-9a-f-]+))?$`)
	savedNameSyntax = regexp.MustCompile(`^[\w-]*$`)
)

func ownerTag(key *apikey.Key) string { return digest([]byte(key.Name))[:12] }

func parseSaved(id string) (saved, bool) {
	m := savedSyntax.FindStringSubmatch(id)
	if m == nil {
		return saved{}, false
	}
	return saved{owner: m[1], source: m[2], template: m[3], name: m[4], nonce: m[5], node: m[6]}, true
}

func (s saved) stored() string {
	return strings.Join([]string{"e2b", s.owner, s.source, s.template, s.name, s.nonce}, ".")
}

func (s saved) id() string { return strings.TrimSuffix(s.stored()+":"+s.node, ":") }

type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`

	createdAt time.Time
}

func (s saved) info() snapshotInfo {
	return snapshotInfo{s.id(), append([]string{}, strings.Fields(s.name)...), s.createdAt}
}

var errNoSnapshot = refuse(http.StatusNotFound, "this key has no such snapshot")

// storedSnapshots returns the names of the snapshots in the key's namespace, and when each
// was made. A node's store can be reached only through a sandbox, which source names.
func (s *Server) storedSnapshots(ctx context.Context, key *apikey.Key, source string) (node string, made map[string]time.Time, err error) {
	made = map[string]time.Time{}
	if s.Snapshots != nil {
		all, err := s.Snapshots.List()
		for _, entry := range all {
			if entry.Namespace == key.Namespace {
				made[entry.Name] = entry.CreatedAt
			}
		}
		return "", made, err
	}
	if source == "" {
		return "", nil, refuse(http.StatusNotImplemented, "listing the snapshots of a whole cluster is not supported: name a sandbox that has not ended")
	}
	t, err := s.find(ctx, key, source)
	if err != nil {
		return "", nil, err
	}
	all, err := t.box.Snapshots(ctx)
	for _, entry := range all {
		made[entry.Name] = entry.CreatedAt
	}
	return t.box.Node, made, err
}

// removeSnapshot starts a sandbox for the purpose, if it is on a node that has none of the namespace's.
func (s *Server) removeSnapshot(ctx context.Context, key *apikey.Key, snap saved) error {
	if s.Snapshots != nil {
		return s.Snapshots.Remove(ctx, snapshot.Ref{Namespace: key.Namespace, Name: snap.stored()})
	}
	for _, t := range s.roster.where(func(t *tenancy) bool { return t.box.Namespace == key.Namespace && t.box.Node == snap.node }) {
		if err := t.box.RemoveSnapshot(ctx, snap.stored()); !hasEnded(err) {
			return err
		}
	}
	spec, err := s.specFor(key, terms{Template: snap.id(), Narrowing: narrowing{Internet: new(false)}})
	if err != nil {
		return err
	}
	spec.Spec.Entrypoint, spec.Spec.Command, spec.Spec.Args, spec.Spec.SnapshotDiskOnly = nil, "", nil, true
	if err := s.reserve(ctx, key, 1); err != nil {
		return err
	}
	defer s.roster.settle(key, nil)
	return s.startFor(ctx, key, spec, func(box *client.Sandbox) error {
		defer s.remove(ctx, box)
		return box.RemoveSnapshot(ctx, snap.stored())
	})
}

// findSnapshot reports whether what a caller gave as a template is the ID of one of its
// snapshots. A name would not do for that, since a later snapshot could take it.
func findSnapshot(key *apikey.Key, id string) (saved, bool, error) {
	snap, ok := parseSaved(id)
	if ok && snap.owner != ownerTag(key) {
		return saved{}, false, errNoSnapshot
	}
	return snap, ok, nil
}

// fromSnapshot returns a spec that starts where one like it left off.
func fromSnapshot(spec policy.Spec, name string) policy.Spec {
	spec.Snapshot, spec.SnapshotDiskOnly, spec.Image, spec.Setup, spec.Volumes = name, false, "", nil, nil
	return spec
}

func (s *Server) snapshot(c *call, t *tenancy) error {
	var req struct {
		Name   string `json:"name"`
		Memory *bool  `json:"memory"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	} else if len(req.Name) > maxSavedName || !savedNameSyntax.MatchString(req.Name) {
		return invalid("a snapshot's name takes up to %d letters, digits, - and _", maxSavedName)
	}
	snap := saved{owner: ownerTag(c.key), source: t.id(), template: t.Template, name: req.Name, nonce: client.NewName()[:6], node: t.box.Node}
	if parent, ok := parseSaved(t.Template); ok {
		snap.template = parent.template
	} else if isImage(t.Template) {
		snap.template = noTemplate
	}
	release, err := s.reserveSnapshot(c.Context(), c.key, t)
	if err != nil {
		return err
	}
	defer release()
	if _, err := t.box.Snapshot(c.Context(), control.SnapshotRequest{Name: snap.stored(), DiskOnly: isFalse(req.Memory)}); err != nil {
		return err
	}
	return c.reply(http.StatusCreated, snap.info())
}

// reserveSnapshot holds a place among a key's snapshots on t's node. The store's own quota
// is a whole namespace's, and there is none without a policy.
func (s *Server) reserveSnapshot(ctx context.Context, key *apikey.Key, t *tenancy) (release func(), err error) {
	a := s.accounts[key.Name]
	a.mu.Lock()
	defer a.mu.Unlock()
	_, made, err := s.storedSnapshots(ctx, key, t.id())
	if err != nil {
		return nil, err
	}
	taken := a.saving
	for name := range made {
		if _, ours, _ := findSnapshot(key, name); ours {
			taken++
		}
	}
	if taken >= key.MaxSnapshots {
		return nil, refuse(http.StatusTooManyRequests, "this key may have %d snapshots on a node: delete one, or have the operator raise its max_snapshots", key.MaxSnapshots)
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
	node, made, err := s.storedSnapshots(c.Context(), c.key, source)
	if err != nil {
		return err
	}
	var found []snapshotInfo
	for name, createdAt := range made {
		snap, ok, _ := findSnapshot(c.key, name)
		snap.node, snap.createdAt = node, createdAt
		if ok && cmp.Or(source, snap.source) == snap.source && slices.Contains([]string{"", snap.name, snap.id()}, query.Get("name")) {
			found = append(found, snap.info())
		}
	}
	return replyPage(c, found, func(i snapshotInfo) (time.Time, string) { return i.createdAt, i.SnapshotID })
}

func (s *Server) deleteSnapshot(c *call) error {
	snap, ok, err := findSnapshot(c.key, c.PathValue("id"))
	if _, isTemplate := s.template(c.key, c.PathValue("id")); isTemplate {
		return refuse(http.StatusForbidden, "only the operator can remove a template")
	} else if !ok || err != nil {
		return errNoSnapshot
	}
	if err := s.removeSnapshot(c.Context(), c.key, snap); err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

type forkResult struct {
	Sandbox *access  `json:"sandbox,omitempty"`
	Error   *refusal `json:"error,omitempty"`
}

// fork starts copies of a sandbox on its own terms. Each succeeds or fails by itself.
func (s *Server) fork(c *call, parent *tenancy) error {
	req := struct {
		Timeout *seconds `json:"timeout"`
		Count   int      `json:"count"`
	}{Count: 1}
	if err := decode(c.body, &req); err != nil {
		return err
	} else if req.Count < 1 || req.Count > maxForks {
		return invalid("count takes a number from 1 to %d", maxForks)
	}
	if _, err := req.Timeout.duration(); err != nil {
		return err
	}
	ctx := c.Context()
	spec, err := s.specFor(c.key, parent.terms)
	if err != nil {
		return err
	}
	if err := s.reserve(ctx, c.key, req.Count); err != nil {
		return err
	}
	point, pointErr := parent.box.Snapshot(ctx, control.SnapshotRequest{Name: snapshot.NewForkName()})
	// Each fork holds on to it. Failing this, it ages out.
	defer func() { _ = parent.box.RemoveSnapshot(context.WithoutCancel(ctx), point.Name) }()
	spec.Node, spec.Spec = parent.box.Node, fromSnapshot(spec.Spec, point.Name)

	results := make([]forkResult, req.Count)
	var forks sync.WaitGroup
	for i := range results {
		forks.Go(func() {
			t, err := &tenancy{owner: parent.owner, terms: parent.terms}, pointErr
			if t.Repeat = ""; err == nil {
				err = s.startFor(ctx, c.key, spec, func(box *client.Sandbox) error { return s.claimNew(ctx, box, t, req.Timeout) })
			}
			if s.settle(c.key, t, err); err != nil {
				results[i].Error = explain(err)
			} else {
				results[i].Sandbox = new(s.access(c.key, t))
			}
		})
	}
	if forks.Wait(); pointErr != nil {
		return pointErr
	}
	return c.reply(http.StatusCreated, results)
}
