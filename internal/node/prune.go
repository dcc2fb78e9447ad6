package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A CacheConfig is [sandbox.Caches] as an operator writes it.
type CacheConfig struct {
	UnusedFor string `hcl:"unused_for,optional"`
	Images    string `hcl:"max_images,optional"`
	Snapshots string `hcl:"max_snapshots,optional"`
	Kernels   string `hcl:"max_boot,optional"`
}

// Parse reads the limits.
func (c CacheConfig) Parse() (caches sandbox.Caches, err error) {
	err = errors.Join(
		parseLimit(&caches.UnusedFor, "the time unused", c.UnusedFor, plan.ParseDuration),
		parseLimit(&caches.Images, "the limit on images", c.Images, plan.ParseSize),
		parseLimit(&caches.Snapshots, "the limit on snapshots", c.Snapshots, plan.ParseSize),
		parseLimit(&caches.Kernels, "the limit on boot files", c.Kernels, plan.ParseSize),
	)
	return caches, err
}

func parseLimit[T ~int64](limit *T, what, text string, parse func(string) (T, error)) error {
	if text == "" {
		return nil
	}
	value, err := parse(text)
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	*limit = max(value, 1) // zero in Caches means the default, so an explicit zero becomes the least limit
	return nil
}

// Pruned says what PruneCaches removed.
type Pruned struct {
	Snapshots   int       `json:"snapshots"`
	Layers      int       `json:"layers"`
	KernelFiles int       `json:"boot_files"`
	Records     int       `json:"records"`
	Size        plan.Size `json:"size"`
}

// PruneCaches removes from the host's caches what has not been used for a while, and
// then the least recently used until each is within its limit. It also removes local records
// that have expired. Work, named snapshots, volumes and whatever a sandbox is using stay.
func PruneCaches(ctx context.Context, h sandbox.Host) (Pruned, error) {
	limits := h.Caches.OrDefaults()
	unusedFor := limits.UnusedFor
	snapshots, snapshotsErr := h.Snapshots().Collect(ctx, unusedFor)

	inUse, err := layersInUse(h)
	if err != nil {
		return Pruned{Snapshots: snapshots.Snapshots, Size: snapshots.Size}, errors.Join(snapshotsErr, err)
	}
	workspaces, workspacesErr := h.Workspaces().Prune(unusedFor, func() ([]string, error) { return layersInUse(h) })
	images := image.NewStore(h.ImagesDir())
	images.Limit = int64(limits.Images)
	layers, layersErr := images.Prune(ctx, unusedFor, inUse...)

	c := Pruned{Snapshots: snapshots.Snapshots, Layers: layers.Layers + workspaces.Layers, Size: snapshots.Size + plan.Size(layers.Bytes+workspaces.Bytes)}
	kernelsErr := pruneKernelCache(h, &c, unusedFor, limits.Kernels, os.RemoveAll)
	recordsErr := removeLocalRecords(h, &c, isExpired, os.RemoveAll)
	return c, errors.Join(snapshotsErr, layersErr, workspacesErr, kernelsErr, recordsErr)
}

// layersInUse returns the files that kept disks lie on, and those that sandboxes need again to be reset, resumed or saved.
func layersInUse(h sandbox.Host) ([]string, error) {
	inUse := h.KeptDisks().Layers()
	sandboxes, err := h.List() // Sweep reports those that are damaged
	if errors.Is(err, versioned.ErrNewer) {
		return nil, fmt.Errorf("no image is collected while a sandbox may be using any: %w", err)
	}
	for _, s := range sandboxes {
		inUse = append(inUse, s.Manifest().Image.Files()...)
	}
	return inUse, nil
}

// pruneKernelCache goes by the files' access times, which may lag by a day. A file that is
// removed too soon is made again, and one that a VM may need again is locked.
func pruneKernelCache(h sandbox.Host, c *Pruned, unusedFor time.Duration, limit plan.Size, remove func(string) error) (err error) {
	const startingFor = 10 * time.Minute // a sandbox may be about to open it
	type item struct {
		path   string
		size   plan.Size
		usedAt time.Time
	}
	var items []item
	var total plan.Size
	entries, _ := os.ReadDir(h.KernelCacheDir()) // there may be none
	for _, entry := range entries {
		it := item{path: filepath.Join(h.KernelCacheDir(), entry.Name())}
		_ = filepath.Walk(it.path, func(_ string, info fs.FileInfo, err error) error {
			if err == nil {
				stat := info.Sys().(*syscall.Stat_t)
				it.size += plan.Size(stat.Blocks * 512)
				if !info.IsDir() || it.usedAt.IsZero() {
					it.usedAt = time.Unix(max(stat.Mtim.Sec, lastRead(info, stat)), 0)
				}
			}
			return nil
		})
		items = append(items, it)
		total += it.size
	}
	slices.SortFunc(items, func(a, b item) int { return a.usedAt.Compare(b.usedAt) })
	for _, it := range items {
		if idle := time.Since(it.usedAt); idle <= startingFor || idle <= unusedFor && total <= limit {
			continue
		}
		lock, lockErr := flock.TryOpen(it.path, flock.Exclusive)
		if lockErr != nil {
			continue
		}
		removeErr := remove(it.path)
		flock.Release(lock)
		if removeErr != nil {
			err = errors.Join(err, removeErr)
			continue
		}
		c.KernelFiles++
		c.Size += it.size
		total -= it.size
	}
	return err
}

// lastRead is zero for a directory, because listing one changes its access time.
func lastRead(info fs.FileInfo, stat *syscall.Stat_t) int64 {
	if info.IsDir() {
		return 0
	}
	return stat.Atim.Sec
}
