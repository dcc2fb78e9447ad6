package kernel

import (
	"bytes"
	"compress/gzip"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/ulikunitz/xz"
)

// maxUnpacked bounds a decompressed kernel or module. Real kernels are near 60 MiB.
const maxUnpacked = 512 << 20

// decompressor reads b through the decoder that its first bytes call for, if any.
func decompressor(b []byte) (io.ReadCloser, error) {
	r := bytes.NewReader(b)
	switch {
	case bytes.HasPrefix(b, []byte("\x28\xb5\x2f\xfd")):
		d, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(true))
		if err != nil {
			return nil, err
		}
		return d.IOReadCloser(), nil
	case bytes.HasPrefix(b, []byte("\x1f\x8b")):
		return gzip.NewReader(r)
	case bytes.HasPrefix(b, []byte("\xfd7zXZ\x00")):
		d, err := xz.NewReader(r)
		return io.NopCloser(d), err
	case bytes.HasPrefix(b, []byte("\x02\x21\x4c\x18")): // lz4's legacy frame, which kernels use
		return io.NopCloser(lz4.NewReader(r)), nil
	}
	return io.NopCloser(r), nil
}
