package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/klauspost/compress/zstd"

	"github.com/paddock-sandbox/paddock/internal/store/image/layer"
)

const archiveSuffix = ".tar.zst"

// Files returns the paths of all that the image is made of. Their base names come from
// their contents.
func (img Image) Files() []string {
	files := slices.Clone(img.Layers)
	for _, c := range img.Changes {
		files = append(files, c.Archive)
	}
	for _, m := range img.Mounts {
		files = append(files, m.File)
	}
	return files
}

// LayerPath returns where the cache has the layer with a base name, if it has that.
func (s *Store) LayerPath(name string) string { return s.path(layersDir, name) }

// Relocate returns the image as it is once each of its files has moved.
func (img Image) Relocate(move func(path string) string) Image {
	img.Layers, img.Changes, img.Mounts = slices.Clone(img.Layers), slices.Clone(img.Changes), slices.Clone(img.Mounts)
	for i, path := range img.Layers {
		img.Layers[i] = move(path)
	}
	for i, c := range img.Changes {
		img.Changes[i].Archive = move(c.Archive)
	}
	for i, m := range img.Mounts {
		img.Mounts[i].File = move(m.File)
	}
	return img
}

// Extend returns the image with a change on top: an uncompressed layer of at most limit
// bytes, which is as hostile as a registry's. It must have an entry for each of its
// directories. The new files go in dir, which the caller discards after a failure.
//
// The result has at most one layer more than MaxLayers: when it would have more than
// that, all its changes are merged into one.
func (img Image) Extend(ctx context.Context, dir string, archive io.Reader, limit int64) (Image, error) {
	scratch, err := scratchFile(dir)
	if err != nil {
		return Image{}, err
	}
	defer scratch.Close()
	builder := layer.NewBuilder(scratch)

	below, merged := len(img.Layers), []string{"change"}
	img.Changes = slices.Clone(img.Changes)
	if below >= MaxLayers && len(img.Changes) > 0 {
		below = img.Changes[0].Below
		for i, c := range img.Changes {
			if err := c.addTo(ctx, builder); err != nil {
				return Image{}, err
			}
			img.Changes[i].Below = below
			merged = append(merged, c.DiffID)
		}
	}
	builder.Allow(limit)
	change, err := receive(ctx, dir, builder, &boundedReader{archive, limit})
	if err != nil {
		return Image{}, err
	}
	change.Below = below

	// The depth is in the name since overlayfs refuses a layer twice.
	path := filepath.Join(dir, key(append(merged, change.DiffID, fmt.Sprint(below))...)+layerSuffix)
	f, err := os.CreateTemp(dir, "new")
	if err != nil {
		return Image{}, err
	}
	defer f.Close()
	if err := layer.Write(ctx, f, builder.Root(), scratch); err != nil {
		return Image{}, err
	}
	if err := f.Chmod(0o444); err != nil {
		return Image{}, err
	}
	img.Layers = append(img.Layers[:below:below], path)
	img.Changes = append(img.Changes, change)
	return img, os.Rename(f.Name(), path)
}

// receive adds an archive to builder, and keeps a copy in dir.
func receive(ctx context.Context, dir string, builder *layer.Builder, archive io.Reader) (Change, error) {
	f, err := os.CreateTemp(dir, "new")
	if err != nil {
		return Change{}, err
	}
	defer f.Close()
	compressor, err := zstd.NewWriter(f, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	if err != nil {
		return Change{}, err
	}
	plain := newDigestReader(ctx, io.TeeReader(archive, compressor), nil)
	err = builder.Add(plain)
	if err == nil {
		_, err = io.Copy(io.Discard, plain) // its sender may yet report a failure
	}
	err = errors.Join(err, compressor.Close())
	if err != nil {
		return Change{}, printableError{err}
	}
	change := Change{Archive: filepath.Join(dir, plain.sum().Hex+archiveSuffix), DiffID: plain.sum().String()}
	return change, os.Rename(f.Name(), change.Archive)
}

// open returns the change's layer, uncompressed.
func (c Change) open() (io.ReadCloser, error) { return openPlain(c.Archive) }

func openPlain(path string) (io.ReadCloser, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	archive, err := decompress(f)
	if err != nil {
		f.Close()
		return nil, err
	}
	return stackedReader{archive, f}, nil
}

func (c Change) addTo(ctx context.Context, builder *layer.Builder) error {
	archive, err := c.open()
	if err != nil {
		return err
	}
	defer archive.Close()
	return builder.Add(newDigestReader(ctx, archive, nil))
}

// A stackedReader closes its source with itself.
type stackedReader struct {
	io.ReadCloser
	source io.Closer
}

func (r stackedReader) Close() error { return errors.Join(r.ReadCloser.Close(), r.source.Close()) }

// A boundedReader fails, rather than ends, when its source goes on too long.
type boundedReader struct {
	r    io.Reader
	left int64
}

func (b *boundedReader) Read(p []byte) (int, error) {
	n, err := b.r.Read(p)
	b.left -= int64(n)
	if b.left < 0 {
		return 0, layer.ErrAllowance
	}
	return n, err
}
