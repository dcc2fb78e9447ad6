package image

import (
	"context"
	"crypto/sha256"
	"encoding/json"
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

const (
	layersDir   = "layers"
	receiptsDir = "receipts"
	imagesDir   = "images"
	workDir     = "work"

	layerSuffix   = ".ext4"
	outlineSuffix = ".outline"
)

// format is part of every key. Change it when the same input should give different files.
const format = "1"

// key returns the file name for a list of strings.
func key(parts ...string) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%s%q", format, parts)))
}

func (s *Store) path(parts ...string) string {
	return filepath.Join(s.dir, filepath.Join(parts...))
}

func outlinePath(layer string) string {
	return strings.TrimSuffix(layer, layerSuffix) + outlineSuffix
}

// use reports whether all the files exist, and marks them as used now.
func use(paths ...string) bool {
	for _, path := range paths {
		if os.Chtimes(path, time.Time{}, time.Now()) != nil {
			return false
		}
	}
	return true
}

// recall returns the image stored under k, if all its layers are still there.
func (s *Store) recall(k string) (Image, bool) {
	var img Image
	path := s.path(imagesDir, k)
	data, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(data, &img) != nil || len(img.Layers) == 0 {
		return Image{}, false
	}
	for i, layer := range img.Layers {
		img.Layers[i] = s.path(layersDir, filepath.Base(layer)) // the store may have moved
	}
	return img, use(img.Layers...) && use(path)
}

// remember stores img under k.
func (s *Store) remember(ctx context.Context, k string, img Image) error {
	j, err := s.begin(ctx, key("remember", k), nil)
	if err != nil {
		return err
	}
	defer j.end()
	return j.publish(s.path(imagesDir, k), func(f *os.File) error { return json.NewEncoder(f).Encode(img) })
}

// cached returns the image stored under k, or makes and stores it.
func (s *Store) cached(ctx context.Context, k string, build func() (Image, error)) (Image, error) {
	if img, ok := s.recall(k); ok {
		return img, nil
	}
	img, err := build()
	if err != nil {
		return Image{}, err
	}
	return img, s.remember(ctx, k, img)
}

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
	held, err := s.hold(ctx, flock.Exclusive)
	if errors.Is(err, fs.ErrNotExist) {
		return pruned, nil
	} else if err != nil {
		return pruned, fmt.Errorf("prune images: %w", err)
	}
	defer held.Close()
	s.sweep()
	surplus := s.surplus(cutoff, keep)

	// Each pass removes the files of a directory that it finds dead.
	var failed error
	pass := func(dir string, dead func(path string, info fs.FileInfo) bool) {
		entries, err := os.ReadDir(s.path(dir))
		if !errors.Is(err, fs.ErrNotExist) {
			failed = errors.Join(failed, err)
		}
		for _, e := range entries {
			path := s.path(dir, e.Name())
			info, err := e.Info()
			if err != nil || !dead(path, info) {
				continue
			}
			if err := os.Remove(path); err != nil {
				failed = errors.Join(failed, err)
				continue
			}
			pruned.Bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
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
	pass(layersDir, func(_ string, info fs.FileInfo) bool { return surplus[info.Name()] })
	pass(layersDir, orphan)
	pass(receiptsDir, orphan)
	if failed != nil {
		return pruned, fmt.Errorf("prune images: %w", failed)
	}
	return pruned, nil
}

// surplus returns the names of the layers that are too old, or do not fit.
func (s *Store) surplus(cutoff time.Time, keep []string) map[string]bool {
	const startingFor = 10 * time.Minute // a sandbox may be about to use it
	var layers []fs.FileInfo
	var total int64
	size := func(info fs.FileInfo) int64 { return info.Sys().(*syscall.Stat_t).Blocks * 512 }
	entries, _ := os.ReadDir(s.path(layersDir)) // Prune reports the failure
	for _, e := range entries {
		if info, err := e.Info(); err == nil && strings.HasSuffix(e.Name(), layerSuffix) {
			layers, total = append(layers, info), total+size(info)
		}
	}
	slices.SortFunc(layers, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })

	surplus := map[string]bool{}
	for _, info := range layers {
		tooMuch := s.Limit > 0 && total > s.Limit && time.Since(info.ModTime()) > startingFor
		if (tooMuch || info.ModTime().Before(cutoff)) && !slices.Contains(keep, s.path(layersDir, info.Name())) {
			surplus[info.Name()], total = true, total-size(info)
		}
	}
	return surplus
}
