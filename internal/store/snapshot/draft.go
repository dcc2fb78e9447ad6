package snapshot

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// headroom is what a snapshot must leave free, for the records of running sandboxes.
const headroom = 64 * plan.MiB

// A Draft is a snapshot in the making. Give it a disk with AddDisk, or files in
// MachineDir and a Shape, or both. Its paths stay the same when it is committed.
type Draft struct {
	Snapshot
	store     *Store
	committed bool
}

// Begin starts a snapshot, unless its name is taken (ErrExists) or its namespace is at
// its quota. The result of a build replaces any of its name. The caller must close the draft.
func (s *Store) Begin(ctx context.Context, ref Ref, source Source) (*Draft, error) {
	if err := ref.check(); err != nil {
		return nil, err
	}
	lock, err := s.lockStore(ctx)
	if err != nil {
		return nil, err
	}
	defer flock.Release(lock)

	if ref.Kind() != Fork { // whose sandboxes get the variables, and which goes once they have started
		source.Plan = record.NewRedactor(source.Plan).Commands(source.Plan)
		source.Plan.Env = source.Plan.HarmlessEnv()
	}
	d := &Draft{store: s}
	d.Manifest = Manifest{Version: Version, ID: strings.ToLower(rand.Text()[:16]), Ref: ref, Source: source}
	d.dir = s.path(dataDir, d.ID)
	if err := d.create(); err != nil {
		return nil, err
	}
	if err := d.linkImage(); err != nil {
		d.Close()
		return nil, fmt.Errorf("begin %s: %w", ref, err)
	}
	return d, nil
}

// create makes and leases the draft's directory, if there is room. The caller holds the store's lock.
func (d *Draft) create() (err error) {
	if err := d.store.makeRoom(d); err != nil {
		return err
	}
	if err := os.Mkdir(d.dir, 0o700); err != nil {
		return err
	}
	d.lease, err = flock.TryOpen(d.dir, flock.Shared)
	return err
}

// linkImage links the image's files into the draft, so that they outlive the image cache
// and any parent snapshot.
func (d *Draft) linkImage() error {
	err := errors.Join(os.Mkdir(d.MachineDir(), 0o755), os.Mkdir(filepath.Join(d.dir, layersDir), 0o700))
	for _, path := range d.Image.Files() {
		err = errors.Join(err, linkOrCopy(path, filepath.Join(d.dir, layersDir, filepath.Base(path))))
	}
	err = errors.Join(err, d.Pristine.linkInto(d.dir))
	d.Image, d.Pristine = relocate(d.Image, d.dir), d.Pristine.in(d.dir)
	return err
}

// linkOrCopy links a file, or copies it if it is on another filesystem.
func linkOrCopy(from, to string) error {
	if err := os.Link(from, to); errors.Is(err, fs.ErrExist) {
		return nil // files are named by their content
	} else if !errors.Is(err, syscall.EXDEV) {
		return err
	}
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	return atomicfile.Write(to, 0o444, func(w io.Writer) error {
		_, err := io.Copy(w, source)
		return err
	})
}

// AddDisk reads what the sandbox has written, as an OCI layer that may be hostile. A snapshot that
// continues its task notes the layer's private paths, and any other leaves out those that were noted before.
func (d *Draft) AddDisk(ctx context.Context, layer io.Reader, private ...string) (err error) {
	// What the sandbox still has of a workspace's layer comes with the rest, and what it has deleted stays behind.
	disk, dir, limit := d.Image.WithoutWorkspace(), filepath.Join(d.dir, layersDir), int64(d.Plan.Limits.Disk)
	if d.Image.HasWorkspace() {
		limit *= 2 // the layer is within the limit, and takes none of the disk
	}
	if !plan.ContinuesTask(d.Name) {
		disk, err = disk.WithoutPrivate(ctx, dir)
	}
	if err == nil {
		disk, err = disk.Extend(ctx, dir, layer, limit)
	}
	if err != nil {
		return fmt.Errorf("save the sandbox's files: %w", err)
	}
	disk.Changes[len(disk.Changes)-1].Private = private
	d.Disk = &disk
	return nil
}

// Commit gives the snapshot its name, unless that has been taken meanwhile (ErrExists)
// or it would exceed its namespace's quota. The draft is a lease on it until closed.
func (d *Draft) Commit(ctx context.Context) error {
	if d.Disk == nil && (d.Kind() == Named || !d.HasMemory()) {
		return fmt.Errorf("%s has no disk", d.Ref)
	}
	// These two kinds are cheap to make again and must be quick to save, so they are not synced.
	if kind := d.Kind(); kind == Fork || kind == Boot {
		d.HostBoot = hostBoot()
	}
	d.CreatedAt = time.Now().UTC()
	d.Digest = d.digest()
	return d.commit(ctx)
}

// commit stores the manifest as it is, and then the name.
func (d *Draft) commit(ctx context.Context) error {
	if err := d.writeManifest(); err != nil {
		return fmt.Errorf("save %s: %w", d.Ref, err)
	}

	lock, err := d.store.lockStore(ctx)
	if err != nil {
		return err
	}
	defer flock.Release(lock)
	if err := d.store.makeRoom(d); err != nil {
		return err
	}
	name := d.store.namePath(d.Ref)
	if err := os.MkdirAll(filepath.Dir(name), 0o700); err != nil {
		return err
	}
	link := filepath.Join(d.dir, "name")
	if err := os.Symlink(d.ID, link); err != nil {
		return err
	}
	if err := os.Rename(link, name); err != nil {
		return err
	}
	d.committed = true
	return d.sync(filepath.Dir(name))
}

// writeManifest makes the files durable, and only then writes the manifest.
func (d *Draft) writeManifest() error {
	err := filepath.WalkDir(d.dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if !entry.IsDir() && !entry.Type().IsRegular() {
			return fmt.Errorf("%s is not a regular file", path)
		}
		return d.sync(path)
	})
	if err != nil {
		return err
	}
	data, err := json.MarshalIndent(d.Manifest, "", "  ")
	if err != nil {
		return err
	}
	path := filepath.Join(d.dir, manifestFile)
	if err := os.WriteFile(path+".new", data, 0o444); err != nil {
		return err
	}
	if err := d.sync(path + ".new"); err != nil {
		return err
	}
	if err := os.Rename(path+".new", path); err != nil {
		return err
	}
	return errors.Join(d.sync(d.dir), d.sync(filepath.Dir(d.dir)))
}

func (d *Draft) sync(path string) error {
	if d.HostBoot != "" {
		return nil
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return f.Sync()
}

// Close ends the lease, and discards a draft that was not committed.
func (d *Draft) Close() {
	if !d.committed {
		_ = os.RemoveAll(d.dir) // or the next collection does
	}
	d.Snapshot.Close()
}

// digest covers what tells snapshots apart. It leaves out the plan, whose form changes
// between releases, and paths, since a store may move.
func (m *Manifest) digest() string {
	files := m.Image.Files()
	if m.Disk != nil {
		files = append(files, m.Disk.Files()...)
	}
	for i, path := range files {
		files[i] = filepath.Base(path)
	}
	facts := []string{m.ID, m.Namespace, m.Name, m.Sandbox, m.Image.Digest, m.Shape}
	return fmt.Sprintf("sha256:%x", sha256.Sum256(fmt.Appendf(nil, "%q%q", facts, files)))
}
