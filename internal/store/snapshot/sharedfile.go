package snapshot

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/klauspost/compress/zstd"

	"github.com/paddock-sandbox/paddock/internal/store/image"
)

// A file travels as its chunks that are not all zeros, each after its offset. That is then
// compressed and encrypted.
const chunkSize = 64 << 10

// seekData is lseek's SEEK_DATA on Linux.
const seekData = 3

// A sharedFile is one of a snapshot's files in the registry.
type sharedFile struct {
	// Path is within the snapshot's directory.
	Path string      `json:"path"`
	Mode fs.FileMode `json:"mode"`
	Size int64       `json:"size"`
	// Chunks is the SHA-256 of its chunks, and Packed that of the same once compressed.
	Chunks string     `json:"chunks"`
	Packed string     `json:"packed"`
	Blob   image.Blob `json:"blob"`
}

// writeChunks writes the chunks of a file to w, and returns their digest.
func writeChunks(ctx context.Context, w io.Writer, path string) (digest string, err error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	hash := sha256.New()
	w = io.MultiWriter(w, hash)
	chunk, zeros := make([]byte, chunkSize), make([]byte, chunkSize)
	for at := int64(0); ctx.Err() == nil; at += chunkSize {
		at, err = f.Seek(at, seekData)
		if errors.Is(err, syscall.ENXIO) {
			return fmt.Sprintf("%x", hash.Sum(nil)), nil
		}
		if err != nil {
			return "", err
		}
		at -= at % chunkSize
		n, err := f.ReadAt(chunk, at)
		if err != nil && !errors.Is(err, io.EOF) {
			return "", err
		}
		if bytes.Equal(chunk[:n], zeros[:n]) {
			continue
		}
		if err := binary.Write(w, binary.BigEndian, at); err != nil {
			return "", err
		}
		if _, err := w.Write(chunk[:n]); err != nil {
			return "", err
		}
	}
	return "", context.Cause(ctx)
}

// readChunks undoes writeChunks, into an empty file.
func readChunks(to *os.File, size int64, r io.Reader) error {
	chunk := make([]byte, chunkSize)
	for {
		var at int64
		if err := binary.Read(r, binary.BigEndian, &at); errors.Is(err, io.EOF) {
			return to.Truncate(size)
		} else if err != nil {
			return err
		}
		if at < 0 || at >= size {
			return errors.New("a chunk lies outside the file")
		}
		n, err := io.ReadFull(r, chunk[:min(chunkSize, size-at)])
		if err != nil {
			return err
		}
		if _, err := to.WriteAt(chunk[:n], at); err != nil {
			return err
		}
	}
}

// scratchFile returns a file on the store's disk that goes when it is closed.
func (s *Store) scratchFile() (*os.File, error) {
	f, err := os.CreateTemp(s.dir, ".scratch")
	if err == nil {
		_ = os.Remove(f.Name()) // it has just been made
	}
	return f, err
}

// upload sends the file at a path within a snapshot.
func (r *Registry) upload(ctx context.Context, snap *Snapshot, path string) (file sharedFile, err error) {
	info, err := os.Stat(filepath.Join(snap.dir, path))
	if err != nil {
		return file, err
	}
	packed, err := r.store.scratchFile()
	if err != nil {
		return file, err
	}
	defer packed.Close()
	hash := sha256.New()
	compressor, err := zstd.NewWriter(io.MultiWriter(packed, hash), zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	if err != nil {
		return file, err
	}
	file = sharedFile{Path: path, Mode: info.Mode().Perm(), Size: info.Size()}
	file.Chunks, err = writeChunks(ctx, compressor, filepath.Join(snap.dir, path))
	if err := errors.Join(err, compressor.Close()); err != nil {
		return file, err
	}
	file.Packed = fmt.Sprintf("%x", hash.Sum(nil))
	file.Blob, err = r.repository.Upload(ctx, func() io.Reader {
		return r.key.crypt(snap.Namespace, file.Packed, io.NewSectionReader(packed, 0, 1<<62))
	})
	return file, err
}

// download puts a file in a draft. Nothing parses the blob until all of it has been verified.
func (r *Registry) download(ctx context.Context, d *Draft, file sharedFile) error {
	if !filepath.IsLocal(file.Path) {
		return errors.New("it lies outside the snapshot")
	}
	path := filepath.Join(d.dir, file.Path)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if linked := r.linkLayer(ctx, file, path); linked {
		return nil
	}
	blob, err := r.store.scratchFile()
	if err != nil {
		return err
	}
	defer blob.Close()
	if err := r.repository.Download(ctx, blob, file.Blob); err != nil {
		return fmt.Errorf("%w: %w", ErrRegistry, err)
	}
	chunks, err := zstd.NewReader(r.key.crypt(d.Namespace, file.Packed, io.NewSectionReader(blob, 0, file.Blob.Size)), zstd.WithDecoderConcurrency(1))
	if err != nil {
		return err
	}
	defer chunks.Close()
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(readChunks(f, file.Size, chunks), f.Chmod(file.Mode.Perm()), f.Close())
}

// linkLayer links a layer that another of the node's snapshots or its cache of images has, and
// reports whether it did. Saved memory needs the very same bytes, so a name is not enough.
func (r *Registry) linkLayer(ctx context.Context, file sharedFile, to string) bool {
	if filepath.Dir(file.Path) != layersDir {
		return false
	}
	others, _ := filepath.Glob(r.store.path(dataDir, "*", file.Path)) // without any, it is downloaded
	for _, other := range append([]string{r.images.LayerPath(filepath.Base(file.Path))}, others...) {
		if info, err := os.Stat(other); err != nil || info.Size() != file.Size {
			continue
		}
		if digest, _ := writeChunks(ctx, io.Discard, other); digest == file.Chunks && os.Link(other, to) == nil {
			return true
		}
	}
	return false
}
