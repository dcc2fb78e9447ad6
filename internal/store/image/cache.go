package image

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"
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

// configFormat is part of the key of each image that has a configuration. Change it when more of
// that is kept, so that it is read again while the layers stay.
const configFormat = "config 2"

// key returns the file name for a list of strings.
func key(parts ...string) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%s%q", format, parts)))
}

func (s *Store) path(parts ...string) string {
	return filepath.Join(s.dir, filepath.Join(parts...))
}

// variant turns the key of an image or a layer into that of its flat form, if the store makes those.
func (s *Store) variant(k string) string {
	if s.Flat {
		return key("flat", k)
	}
	return k
}

func (s *Store) imagePath(k string) string { return s.path(imagesDir, s.variant(k)) }

func outlinePath(layer string) string {
	return strings.TrimSuffix(layer, layerSuffix) + outlineSuffix
}

// touch reports whether all the files exist, and marks them as used now.
func touch(paths ...string) bool {
	for _, path := range paths {
		if err := os.Chtimes(path, time.Time{}, time.Now()); err != nil {
			return false
		}
	}
	return true
}

// loadImage returns the image stored under k, if all its layers are still there.
func (s *Store) loadImage(k string) (Image, bool) {
	var img Image
	path := s.imagePath(k)
	data, err := os.ReadFile(path)
	if err != nil {
		return Image{}, false
	}
	if err := json.Unmarshal(data, &img); err != nil || len(img.Layers) == 0 {
		return Image{}, false
	}
	for i, layer := range img.Layers {
		img.Layers[i] = s.path(layersDir, filepath.Base(layer)) // the store may have moved
	}
	return img, touch(img.Layers...) && touch(path)
}

// storeImage stores img under k.
func (s *Store) storeImage(ctx context.Context, k string, img Image) error {
	j, err := s.lockJob(ctx, key("remember", k), nil)
	if err != nil {
		return err
	}
	defer j.end()
	return j.publish(s.imagePath(k), func(f *os.File) error { return json.NewEncoder(f).Encode(img) })
}

// cached returns the image stored under k, or makes and stores it.
func (s *Store) cached(ctx context.Context, k string, build func() (Image, error)) (Image, error) {
	if img, ok := s.loadImage(k); ok {
		return img, nil
	}
	img, err := build()
	if err != nil {
		return Image{}, err
	}
	return img, s.storeImage(ctx, k, img)
}
