package build

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"compress/gzip"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
)

// decompress knows a compression by its first bytes. It returns anything else as it is.
func decompress(r io.Reader) (io.Reader, error) {
	const maxWindow = 128 << 20
	buffered := bufio.NewReader(r)
	switch magic, _ := buffered.Peek(6); { // the next read reports any error
	case bytes.HasPrefix(magic, []byte("\x1f\x8b\x08")):
		return gzip.NewReader(buffered)
	case bytes.HasPrefix(magic, []byte("BZh")):
		return bzip2.NewReader(buffered), nil
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		return xz.NewReader(buffered)
	case bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")): // with one goroutine, it needs no closing
		return zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
	}
	return buffered, nil
}

// sniffArchive reports whether r has a tar archive, compressed or not. It returns all that r had.
func sniffArchive(r io.Reader) (whole io.Reader, isArchive bool) {
	const enough = 8 << 20 // for the first block of any compression
	var read bytes.Buffer
	plain, err := decompress(io.TeeReader(io.LimitReader(r, enough), &read))
	if err == nil {
		_, err = tar.NewReader(plain).Next()
	}
	return io.MultiReader(&read, r), err == nil
}

// readArchive visits the entries of a tar archive, compressed or not.
func readArchive(r io.Reader, visit func(*tar.Header, io.Reader) error) error {
	plain, err := decompress(r)
	if err != nil {
		return err
	}
	return tarfile.Each(io.LimitReader(plain, int64(maxCopySize)), maxCopyEntries, visit)
}
