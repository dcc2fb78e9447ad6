package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// GatewayFile holds what a saved VM's programs may have cached of their gateway.
	// It has the key of the sandbox's certificate authority, and so stays on its node.
	GatewayFile = "gateway"
	// SharedGatewayFile is the same without the key, which nodes with the [ClusterKey] can derive.
	SharedGatewayFile = "gateway.shared"

	// sharedMark, in a snapshot's directory, says that the registry has had it.
	sharedMark = "shared"
	// removedDir has a file NAMESPACE/NAME with the ID of each shared snapshot that was
	// removed here, until the registry knows.
	removedDir = "removed"

	// lookUpTimeout is how long a start waits to hear what the registry has.
	lookUpTimeout = 15 * time.Second
)

// ErrRegistry marks a failure of the registry, which may pass.
var ErrRegistry = errors.New("the registry that shares snapshots failed")

var idSyntax = regexp.MustCompile(`^[a-z0-9]{16}$`)

// A Registry shares a store's named snapshots with other nodes, through an OCI repository that is
// not trusted. Each name has a tag, whose index is sealed for that name with the cluster's key.
type Registry struct {
	store      *Store
	images     *image.Store
	repository image.Repository
	key        ClusterKey
}

// Registry returns the store's side of a repository, and sends nothing yet.
func (s *Store) Registry(images *image.Store, repository string, key ClusterKey) (*Registry, error) {
	repo, err := images.Repository(repository)
	if err != nil {
		return nil, err
	}
	return &Registry{store: s, images: images, repository: repo, key: key}, nil
}

// Fingerprint is the same for the nodes that share snapshots with one another, and is no secret.
func (r *Registry) Fingerprint() string {
	return fmt.Sprintf("%.8x", r.key.Derive("fingerprint", r.repository.String()))
}

// An index is what a tag holds.
type index struct {
	Manifest
	Files []sharedFile `json:"files,omitempty"`
	// Removed says that the snapshot with this ID is gone, which not every registry can say by deleting it.
	Removed bool `json:"removed,omitempty"`
}

// lookUp returns nil if the registry has never had the name.
func (r *Registry) lookUp(ctx context.Context, ref Ref) (*index, error) {
	ctx, cancel := context.WithTimeout(ctx, lookUpTimeout)
	defer cancel()
	sealed, err := r.repository.Get(ctx, r.key.tag(ref))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrRegistry, err)
	}
	text, err := r.key.sealer(ref).Open(nil, nil, sealed, nil)
	if err != nil {
		return nil, fmt.Errorf("what the registry has as %s was not put there under that name by a node of this cluster", ref)
	}
	var found index
	if err := versioned.Decode(text, Version, &found); err != nil {
		return nil, fmt.Errorf("the registry's %s: %w", ref, err)
	}
	if found.Ref != ref || !idSyntax.MatchString(found.ID) {
		return nil, fmt.Errorf("the registry's %s is damaged", ref)
	}
	return &found, nil
}

func (r *Registry) put(ctx context.Context, x index) error {
	text, err := json.Marshal(x)
	if err != nil {
		return err
	}
	var blobs []image.Blob
	for _, file := range x.Files {
		blobs = append(blobs, file.Blob)
	}
	return r.repository.Put(ctx, r.key.tag(x.Ref), r.key.sealer(x.Ref).Seal(nil, nil, text, nil), blobs)
}

// Has reports whether the registry has a snapshot of a name that this node has not removed.
func (r *Registry) Has(ctx context.Context, ref Ref) (bool, error) {
	if err := ref.check(); err != nil {
		return false, err
	}
	found, err := r.lookUp(ctx, ref)
	return found != nil && !found.Removed && found.ID != r.store.removedID(ref), err
}

// Withdraw removes the registry's snapshot of a name, and reports whether there was one. Each node
// drops its copy when that is next wanted.
func (r *Registry) Withdraw(ctx context.Context, ref Ref) (found bool, err error) {
	unlock, err := r.lock(ctx, ref)
	if err != nil {
		return false, err
	}
	defer unlock()
	return r.withdraw(ctx, ref, "")
}

// withdraw removes only the snapshot with onlyID, unless that is empty.
func (r *Registry) withdraw(ctx context.Context, ref Ref, onlyID string) (found bool, err error) {
	x, err := r.lookUp(ctx, ref)
	if x == nil || x.Removed || onlyID != "" && x.ID != onlyID {
		return false, err
	}
	err = r.put(ctx, index{Manifest: Manifest{Version: Version, ID: x.ID, Ref: ref}, Removed: true})
	return err == nil, err
}

// lock orders the node's transfers of one name. It is not the name's own lock, which a build holds meanwhile.
func (r *Registry) lock(ctx context.Context, ref Ref) (unlock func(), err error) {
	if err := ref.check(); err != nil {
		return nil, err
	}
	return r.store.Lock(ctx, Ref{Node, r.key.tag(ref)}, nil)
}

func (s *Store) isShared(id string) bool {
	_, err := os.Stat(s.path(dataDir, id, sharedMark))
	return err == nil
}

func (s *Store) markShared(id string) error {
	return os.WriteFile(s.path(dataDir, id, sharedMark), nil, 0o444)
}

func (s *Store) removedPath(ref Ref) string { return s.path(removedDir, ref.Namespace, ref.Name) }

func (s *Store) removedID(ref Ref) string {
	id, _ := os.ReadFile(s.removedPath(ref)) // there is usually none
	return string(id)
}

// noteRemoved keeps a shared snapshot from coming back, and has it removed from the other nodes.
func (s *Store) noteRemoved(ref Ref, id string) error {
	if err := os.MkdirAll(filepath.Dir(s.removedPath(ref)), 0o700); err != nil {
		return err
	}
	return atomicfile.WriteFile(s.removedPath(ref), []byte(id), 0o600)
}

// Publish tells the registry what has become of a name on this node: that its snapshot was
// removed, or made. The error is [ErrExists] if another node has shared one of that name.
func (r *Registry) Publish(ctx context.Context, ref Ref) error {
	unlock, err := r.lock(ctx, ref)
	if err != nil {
		return err
	}
	defer unlock()
	if err := r.publishRemoval(ctx, ref); err != nil {
		return fmt.Errorf("remove %s from the registry: %w", ref, err)
	}
	snap, err := r.store.Open(ctx, ref)
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	defer snap.Close()
	if err := r.publish(ctx, snap); err != nil {
		return fmt.Errorf("share %s: %w", ref, err)
	}
	if id, _ := os.Readlink(r.store.namePath(ref)); id == "" { // it was removed during the upload
		return r.store.noteRemoved(ref, snap.ID)
	}
	return nil
}

// PublishRemoval is the part of Publish that sends no snapshot.
func (r *Registry) PublishRemoval(ctx context.Context, ref Ref) error {
	unlock, err := r.lock(ctx, ref)
	if err != nil {
		return err
	}
	defer unlock()
	return r.publishRemoval(ctx, ref)
}

func (r *Registry) publishRemoval(ctx context.Context, ref Ref) error {
	id := r.store.removedID(ref)
	if id == "" {
		return nil
	}
	if _, err := r.withdraw(ctx, ref, id); err != nil {
		return err
	}
	return os.Remove(r.store.removedPath(ref))
}

func (r *Registry) publish(ctx context.Context, snap *Snapshot) error {
	if r.store.isShared(snap.ID) {
		return nil
	}
	other, err := r.lookUp(ctx, snap.Ref)
	switch {
	case err != nil:
		return err
	case other == nil || other.Removed || other.ID == snap.ID || snap.IsPaused():
	case !plan.IsBuildResult(snap.Name):
		return fmt.Errorf("one from another node %w", ErrExists)
	case other.CreatedAt.After(snap.CreatedAt): // which replaces this one when it is next wanted
		return r.store.markShared(snap.ID)
	}
	shared, paths, err := snap.shareable()
	if err != nil {
		return err
	}
	x := index{Manifest: shared}
	for _, path := range paths {
		file, err := r.upload(ctx, snap, path)
		if err != nil {
			return err
		}
		x.Files = append(x.Files, file)
	}
	if err := r.put(ctx, x); err != nil {
		return errors.Join(err, r.store.noteRemoved(snap.Ref, snap.ID)) // in case the registry has it even so
	}
	return r.store.markShared(snap.ID)
}

// shareable returns the snapshot as other nodes may have it, and the paths of its files. Memory
// stays behind if only this node has the key of the authority that its programs trust.
func (s *Snapshot) shareable() (m Manifest, paths []string, err error) {
	hasSharedGateway := func(dir string) bool {
		_, err := os.Stat(filepath.Join(s.dir, dir, SharedGatewayFile))
		return err == nil
	}
	m = s.Manifest
	dirs := []string{layersDir}
	if m.HasMemory() && hasSharedGateway(machineDir) {
		dirs = append(dirs, machineDir)
	} else {
		m.Shape = ""
	}
	switch p := m.Pristine; {
	case p == nil || p.Machine == "":
	case hasSharedGateway(pristineDir):
		dirs = append(dirs, pristineDir)
	case p.Disk != nil:
		m.Pristine = m.PristineFor(false)
	default:
		return m, nil, errors.New("its verifiers start from memory that was saved before the node shared snapshots")
	}
	m.Digest = m.digest()
	for _, dir := range dirs {
		err = errors.Join(err, fs.WalkDir(os.DirFS(s.dir), dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() && entry.Name() != GatewayFile {
				paths = append(paths, path)
			}
			return err
		}))
	}
	return m, paths, err
}

// An Admit judges a snapshot before its files are fetched, and returns its namespace's quota on this node.
type Admit func(*Manifest) (plan.Quota, error)

// Fetch makes the node's snapshot of a name the same as the registry's: it downloads a new one, and
// removes one that is gone. It leaves alone a snapshot that was never shared, and any that the
// node has while the registry fails. With a nil admit it only removes.
func (r *Registry) Fetch(ctx context.Context, ref Ref, admit Admit) error {
	if err := ref.check(); err != nil {
		return err
	}
	found, err := r.lookUp(ctx, ref)
	id, _ := os.Readlink(r.store.namePath(ref)) // empty if the node has none
	if err != nil && id == "" {
		return err
	}
	if found == nil || found.ID == id && !found.Removed {
		return nil
	}

	unlock, err := r.lock(ctx, ref)
	if err != nil {
		return err
	}
	defer unlock()
	if now, _ := os.Readlink(r.store.namePath(ref)); now != id { // another start has fetched it
		return nil
	}
	if id != "" {
		own, _ := readManifest(r.store.path(dataDir, id)) // one that cannot be read is not the newer
		if !r.store.isShared(id) || !found.Removed && own.CreatedAt.After(found.CreatedAt) {
			return nil
		}
		if err := r.store.remove(ctx, ref, id, false); err != nil {
			return err
		}
	}
	if found.Removed || found.ID == r.store.removedID(ref) || admit == nil {
		return nil
	}
	quota, err := admit(&found.Manifest)
	if err != nil {
		return err
	}
	if err := r.receive(ctx, found, quota); err != nil {
		return fmt.Errorf("fetch %s: %w", ref, err)
	}
	return nil
}

func (r *Registry) receive(ctx context.Context, x *index, quota plan.Quota) error {
	var size plan.Size
	for _, file := range x.Files {
		if !strings.HasPrefix(file.Path, layersDir) { // a layer may be here already
			size += plan.Size(file.Blob.Size)
		}
	}
	if size > quota.SnapshotSpace {
		return fmt.Errorf("it takes over %s, and the profile's storage.max_snapshot_space is %s", size, quota.SnapshotSpace)
	}
	d := &Draft{store: r.store, Snapshot: Snapshot{Manifest: x.Manifest, dir: r.store.path(dataDir, x.ID)}}
	d.Plan.Storage.Quota = quota
	lock, err := r.store.lockStore(ctx)
	if err != nil {
		return err
	}
	err = d.create()
	flock.Release(lock)
	if err != nil {
		return err
	}
	defer d.Close()
	for _, file := range x.Files {
		if err := r.download(ctx, d, file); err != nil {
			return fmt.Errorf("%s: %w", file.Path, err)
		}
	}
	if err := r.store.markShared(d.ID); err != nil {
		return err
	}
	return d.commit(ctx)
}

// Sync publishes all that the registry has yet to hear of, but for paused sandboxes, which only
// a drain sends. It removes those of them that have gone on elsewhere.
func (r *Registry) Sync(ctx context.Context) error {
	entries, err := r.store.List()
	removed, _ := filepath.Glob(r.store.path(removedDir, "*", "[^.]*")) // the pattern is well formed
	for _, path := range removed {
		err = errors.Join(err, r.PublishRemoval(ctx, Ref{filepath.Base(filepath.Dir(path)), filepath.Base(path)}))
	}
	for _, e := range entries {
		switch isShared := r.store.isShared(e.ID); {
		case e.Kind() != Named || e.Problem != "":
		case e.IsPaused() && isShared:
			err = errors.Join(err, r.Fetch(ctx, e.Ref, nil))
		case !e.IsPaused() && !isShared:
			err = errors.Join(err, r.Publish(ctx, e.Ref))
		}
	}
	return err
}

// Take is Fetch for a snapshot that is to be on this node alone, so that nothing here follows its removal from another.
func (r *Registry) Take(ctx context.Context, ref Ref, admit Admit) error {
	if err := r.Fetch(ctx, ref, admit); err != nil {
		return err
	}
	snap, err := r.store.Open(ctx, ref)
	if err != nil {
		return err
	}
	defer snap.Close()
	return os.RemoveAll(filepath.Join(snap.dir, sharedMark))
}
