package image

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

// Pruned says what Prune removed.
type Pruned struct {
	Layers int
	Bytes  int64
}

// Prune removes the layers that no Pull has returned for the given time, then the least
// recently used until the rest are within Limit, and what killed pulls left behind. It
// spares the layers in keep, and waits for the pulls in progress.
func (s *Store) Prune(ctx context.Context, unusedFor time.Duration, keep ...string) (Pruned, error) {
	var pruned Pruned
	cutoff := time.Now().Add(-unusedFor)
	lock, err := flock.Open(ctx, s.dir, flock.Exclusive)
	if errors.Is(err, fs.ErrNotExist) {
		return pruned, nil
	} else if err != nil {
		return pruned, fmt.Errorf("prune images: %w", err)
	}
	defer lock.Close()
	s.sweep()
	evictable := s.evictable(cutoff, keep)

	// Each pass removes the files of a directory that it finds unwanted.
	var failed error
	pass := func(dir string, unwanted func(path string, info fs.FileInfo) bool) {
		entries, err := os.ReadDir(s.path(dir))
		if !errors.Is(err, fs.ErrNotExist) {
			failed = errors.Join(failed, err)
		}
		for _, e := range entries {
			path := s.path(dir, e.Name())
			info, err := e.Info()
			if err != nil || !unwanted(path, info) {
				continue
			}
			if err := os.Remove(path); err != nil {
				failed = errors.Join(failed, err)
				continue
			}
			pruned.Bytes += diskUsage(info)
			if strings.HasSuffix(path, layerSuffix) {
				pruned.Layers++
			}
		}
	}
	old := func(_ string, info fs.FileInfo) bool { return info.ModTime().Before(cutoff) }
	// The names of outlines and receipts begin with that of their layer.
	orphan := func(path string, _ fs.FileInfo) bool {
		layer, _, _ := strings.Cut(filepath.Base(path), ".")
		_, err := os.Stat(s.path(layersDir, layer+layerSuffix))
		return errors.Is(err, fs.ErrNotExist)
	}
	pass(imagesDir, old)
	pass(layersDir, func(_ string, info fs.FileInfo) bool { return evictable[info.Name()] })
	pass(layersDir, orphan)
	pass(receiptsDir, orphan)
	if failed != nil {
		return pruned, fmt.Errorf("prune images: %w", failed)
	}
	return pruned, nil
}

// evictable returns the names of the layers that are too old, or do not fit.
func (s *Store) evictable(cutoff time.Time, keep []string) map[string]bool {
	const startingFor = 10 * time.Minute // a sandbox may be about to use it
	var layers []fs.FileInfo
	var total int64
	entries, _ := os.ReadDir(s.path(layersDir)) // Prune reports the failure
	for _, e := range entries {
		if info, err := e.Info(); err == nil && strings.HasSuffix(e.Name(), layerSuffix) {
			layers = append(layers, info)
			total += diskUsage(info)
		}
	}
	slices.SortFunc(layers, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })

	evictable := map[string]bool{}
	for _, info := range layers {
		tooMuch := s.Limit > 0 && total > s.Limit && time.Since(info.ModTime()) > startingFor
		if (tooMuch || info.ModTime().Before(cutoff)) && !slices.Contains(keep, s.path(layersDir, info.Name())) {
			evictable[info.Name()] = true
			total -= diskUsage(info)
		}
	}
	return evictable
}

func diskUsage(info fs.FileInfo) int64 { return info.Sys().(*syscall.Stat_t).Blocks * 512 }
