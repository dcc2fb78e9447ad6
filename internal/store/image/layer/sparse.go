package layer

import (
	"io"
	"os"
	"slices"
)

// A sparseWriter fills a new file, and leaves a hole for each write of nothing but
// zeros. A sparse file in a layer thus takes little of the host's disk.
type sparseWriter struct{ io.ReadWriteSeeker }

func (w sparseWriter) Write(p []byte) (int, error) {
	if len(p) < blockSize || slices.ContainsFunc(p, func(b byte) bool { return b != 0 }) {
		return w.ReadWriteSeeker.Write(p)
	}
	if _, err := w.Seek(int64(len(p)), io.SeekCurrent); err != nil {
		return 0, err
	}
	return len(p), nil
}

// endSparse makes f end at its offset, in case its last part is a hole.
func endSparse(f *os.File) error {
	size, err := f.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	return f.Truncate(size)
}
