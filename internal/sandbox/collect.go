package sandbox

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

	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Collected says what Collect removed.
type Collected struct {
	Snapshots int       `json:"snapshots"`
	Layers    int       `json:"layers"`
	BootFiles int       `json:"boot_files"`
	Records   int       `json:"records"`
	Size      plan.Size `json:"size"`
}

// Collect removes from the host's caches what has not been used for a while, and
// then the least recently used until each is within its limit. Named snapshots, volumes
// and whatever a sandbox is using stay.
func (h Host) Collect(ctx context.Context) (Collected, error) {
	limits := h.Caches.OrDefaults()
	unusedFor := limits.UnusedFor
	snapshots, snapshotsErr := h.Snapshots().Collect(ctx, unusedFor)

	// A sandbox needs its layers again to be reset, resumed or saved.
	var inUse []string
	sandboxes, listErr := h.List() // Sweep reports those that are damaged
	if errors.Is(listErr, versioned.ErrNewer) {
		return Collected{Snapshots: snapshots.Snapshots, Size: snapshots.Size},
			errors.Join(snapshotsErr, fmt.Errorf("no image is collected while a sandbox may be using any: %w", listErr))
	}
	for _, s := range sandboxes {
		inUse = append(inUse, s.state.Image.Layers...)
	}
	images := image.NewStore(h.path("images"))
	images.Limit = int64(limits.Images)
	layers, layersErr := images.Prune(ctx, unusedFor, inUse...)

	c := Collected{Snapshots: snapshots.Snapshots, Layers: layers.Layers, Size: snapshots.Size + plan.Size(layers.Bytes)}
	err := errors.Join(snapshotsErr, layersErr, h.collectBoot(&c, unusedFor, limits.Boot), h.collectKept(&c, unusedFor))
	return c, err
}

// collectBoot goes by the kernel's access times, which may lag by a day. A file that goes
// too soon is made again, and one that a VM may need again is locked.
func (h Host) collectBoot(c *Collected, unusedFor time.Duration, limit plan.Size) (err error) {
	const startingFor = 10 * time.Minute // a sandbox may be about to open it
	type item struct {
		path   string
		size   plan.Size
		usedAt time.Time
	}
	var items []item
	var total plan.Size
	entries, _ := os.ReadDir(h.Tools().CacheDir) // there may be none
	for _, entry := range entries {
		it := item{path: filepath.Join(h.Tools().CacheDir, entry.Name())}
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
		items, total = append(items, it), total+it.size
	}
	slices.SortFunc(items, func(a, b item) int { return a.usedAt.Compare(b.usedAt) })
	for _, it := range items {
		if idle := time.Since(it.usedAt); idle <= startingFor || idle <= unusedFor && total <= limit {
			continue
		}
		if sole, lockErr := flock.TryOpen(it.path, flock.Exclusive); lockErr == nil {
			err = errors.Join(err, os.RemoveAll(it.path))
			flock.Release(sole)
			c.BootFiles, c.Size, total = c.BootFiles+1, c.Size+it.size, total-it.size
		}
	}
	return err
}

// lastRead is zero for a directory, which looking at reads.
func lastRead(info fs.FileInfo, stat *syscall.Stat_t) int64 {
	if info.IsDir() {
		return 0
	}
	return stat.Atim.Sec
}

// collectKept removes the old records of unattended sandboxes.
func (h Host) collectKept(c *Collected, unusedFor time.Duration) (err error) {
	records, _ := fs.Glob(os.DirFS(h.KeptDir()), "*/*") // the pattern is valid
	for _, name := range records {
		dir := filepath.Join(h.KeptDir(), name)
		if result, readErr := record.ReadResult(dir); readErr == nil && time.Since(result.EndedAt) > unusedFor {
			err = errors.Join(err, os.RemoveAll(dir))
			_ = os.Remove(filepath.Dir(dir)) // if that was its last
			c.Records++
		}
	}
	return err
}
