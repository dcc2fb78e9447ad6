package image

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash"
	"io"
	"os"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/paddock-sandbox/paddock/internal/store/image/layer"
)

const (
	// maxStream bounds a layer's archive: its files, their headers and any padding.
	maxStream = layer.MaxSize + 4<<30
	// maxWindow bounds the memory that a zstd stream can ask for. It is zstd's own default.
	maxWindow = 128 << 20
)

// unpack adds b to builder and verifies its digests. Download is the path for b.open.
func (p *pull) unpack(ctx context.Context, builder *layer.Builder, b *blob, download string) error {
	source, err := b.open(ctx, download)
	if err != nil {
		return err
	}
	defer source.Close()
	raw := newDigestReader(ctx, source, func(n int64) { p.meter.advance(b, n) })
	archive, err := decompress(raw)
	if err != nil {
		return err
	}
	defer archive.Close()
	plain := newDigestReader(ctx, archive, nil)
	err = builder.Add(plain)
	if err == nil {
		_, err = io.Copy(io.Discard, plain) // the digest covers what follows the last entry
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	_ = os.Remove(download) // good or bad, nobody should resume it
	switch {
	case err != nil:
		return err
	case b.digest != v1.Hash{} && raw.sum() != b.digest:
		return fmt.Errorf("the content has digest %s, but the manifest says %s", raw.sum(), b.digest)
	case plain.sum() != b.diffID:
		return fmt.Errorf("the content has diff ID %s, not the one in the image's configuration", plain.sum())
	}
	return nil
}

// decompress undoes gzip or zstd, and passes anything else through. Like Docker it goes
// by the content, because media types are often wrong.
func decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, 64<<10)
	magic, _ := buffered.Peek(4)
	switch {
	case isGzip(magic):
		return gzip.NewReader(buffered)
	case isZstd(magic):
		d, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, err
		}
		return d.IOReadCloser(), nil
	}
	return io.NopCloser(buffered), nil
}

func isGzip(magic []byte) bool { return bytes.HasPrefix(magic, []byte{0x1f, 0x8b, 8}) }

// isZstd reports whether magic begins a frame, ordinary or skippable (RFC 8878).
func isZstd(magic []byte) bool {
	return string(magic) == "\x28\xb5\x2f\xfd" || len(magic) == 4 && magic[0]>>4 == 5 && string(magic[1:]) == "\x2a\x4d\x18"
}

// A digestReader hashes and counts what is read through it. It fails when its context ends,
// and past maxStream bytes.
type digestReader struct {
	ctx   context.Context
	r     io.Reader
	hash  hash.Hash
	n     int64
	count func(total int64) // may be nil
}

func newDigestReader(ctx context.Context, r io.Reader, count func(total int64)) *digestReader {
	return &digestReader{ctx: ctx, r: r, hash: sha256.New(), count: count}
}

func (t *digestReader) Read(p []byte) (int, error) {
	if err := t.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := t.r.Read(p)
	t.hash.Write(p[:n])
	t.n += int64(n)
	if t.n > maxStream {
		return 0, fmt.Errorf("the archive exceeds the limit of %d GiB", maxStream>>30)
	}
	if t.count != nil {
		t.count(t.n)
	}
	return n, err
}

func (t *digestReader) sum() v1.Hash {
	return v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(t.hash.Sum(nil))}
}
