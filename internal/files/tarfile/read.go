// Package tarfile reads, extracts and writes the tar archives in which files travel into
// and out of sandboxes. An archive may be hostile. Callers add their own rules, entry by
// entry, on which names and sizes they accept.
//
// These archives keep permissions and times of modification, and no owners. Package
// tartree writes the exact copies that images need.
package tarfile

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"math"
)

// NoLimit is the limit on entries for a caller that bounds an archive in another way.
const NoLimit = math.MaxInt

// An InvalidError is the fault of an archive or of the files to put in one, and not of
// the disk or the connection.
type InvalidError struct{ error }

func (e InvalidError) Unwrap() error { return e.error }

func invalidf(format string, args ...any) error { return InvalidError{fmt.Errorf(format, args...)} }

// Each calls visit for each entry of an archive, and stops at the first error. It does
// not read ahead, so r is at the start of the entry's content when visit is called.
func Each(r io.Reader, maxEntries int, visit func(header *tar.Header, content io.Reader) error) error {
	archive := tar.NewReader(r)
	for count := 0; ; count++ {
		header, err := archive.Next()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, tar.ErrHeader), errors.Is(err, tar.ErrFieldTooLong), errors.Is(err, io.ErrUnexpectedEOF):
			return invalidf("read the archive: %w", err)
		case err != nil && !errors.Is(err, tar.ErrInsecurePath): // names are the visitor's to judge
			return err
		case count == maxEntries:
			return invalidf("the archive has more than the limit of %d entries", maxEntries)
		}
		// A directory or a link can claim any size, even a negative one.
		header.Size = max(header.Size, 0)
		if err := visit(header, archive); err != nil {
			return err
		}
	}
}
