package workspace

import (
	"archive/tar"
	"bufio"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"math"
	"os"
	"path"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
)

// A Digest tells one copy of a directory from another. It is of content and never of inodes or
// clocks, so no edit can go unnoticed.
type Digest struct {
	// Baseline is the SHA-256 of the copy's baseline.
	Baseline string
	// Whole also covers its directories, permissions and repositories.
	Whole string
}

// A Digester is a [tarfile.Writer] that takes a copy, and finds its [Digest].
type Digester struct {
	baseline              *tar.Writer
	baselineSum, otherSum hash.Hash
	screen                io.Writer
	// content takes that of the current entry.
	content       io.Writer
	room, entries int64
}

// NewDigester returns a Digester that shows screen all names and content, and fails if the
// copy and its baseline would not fit on a disk of that size.
func NewDigester(screen io.Writer, room int64) *Digester {
	d := &Digester{baselineSum: sha256.New(), otherSum: sha256.New(), screen: screen, room: room}
	d.baseline = tar.NewWriter(d.baselineSum)
	return d
}

func inRepository(name string) bool { return strings.Contains("/"+name+"/", "/.git/") }

// versionOf describes an entry as a baseline has it, without content. It is absent if it is no part of one.
func versionOf(h *tar.Header) patch.Version {
	switch {
	case h.Typeflag == tar.TypeDir || inRepository(h.Name):
		return patch.Version{}
	case h.Typeflag == tar.TypeSymlink:
		return patch.Version{Mode: patch.Link, Size: int64(len(h.Linkname)), Modified: timeOf(h)}
	case h.Mode&0o100 != 0:
		return patch.Version{Mode: patch.Executable, Size: h.Size, Modified: timeOf(h)}
	}
	return patch.Version{Mode: patch.Regular, Size: h.Size, Modified: timeOf(h)}
}

// timeOf returns the time that an entry has once it has been through an archive.
func timeOf(h *tar.Header) time.Time {
	if h.ModTime.IsZero() {
		return time.Unix(0, 0)
	}
	return h.ModTime
}

// WriteHeader starts an entry.
func (d *Digester) WriteHeader(h *tar.Header) error {
	v, modified := versionOf(h), timeOf(h)
	if err := d.charge(h, v); err != nil {
		return err
	}
	if modified.Unix() < 0 || modified.Unix() > math.MaxInt32 {
		return fmt.Errorf("the time of %.200q is before 1970 or after 2037", h.Name)
	}
	if inRepository(h.Name) { // an excerpt's files are always new
		modified = time.Unix(0, 0)
	}
	line := fmt.Appendf(nil, "%s\x00%s\x00%c %o %d %d\x00", h.Name, h.Linkname, h.Typeflag, h.Mode, h.Size, modified.UnixNano())
	d.content = d.otherSum
	if _, err := d.Write(line); err != nil || v.Mode == patch.Absent {
		return err
	}
	d.content = d.baseline
	if err := d.baseline.WriteHeader(baselineHeader(h.Name, v)); err != nil {
		return err
	}
	_, err := io.WriteString(d.baseline, h.Linkname)
	return err
}

// charge counts an entry against the limits.
func (d *Digester) charge(h *tar.Header, v patch.Version) error {
	const maxEntries, diskBlock, tarBlock = 1 << 20, 4096, 512
	d.entries++
	d.room -= (h.Size + diskBlock - 1) / diskBlock * diskBlock
	if v.Mode != patch.Absent {
		d.room -= tarBlock + v.Size
	} else if h.Typeflag == tar.TypeDir {
		d.room -= diskBlock
	}
	switch {
	case d.entries > maxEntries:
		return fmt.Errorf("it has more than %d files", maxEntries)
	case d.room < 0:
		return errors.New("it and its baseline do not fit in the disk limit")
	}
	return nil
}

// Write takes the content of the current entry.
func (d *Digester) Write(p []byte) (int, error) {
	if _, err := d.screen.Write(p); err != nil {
		return 0, err
	}
	return d.content.Write(p)
}

// Finish returns the digest of all that was written.
func (d *Digester) Finish() (Digest, error) {
	err := d.baseline.Close()
	baseline := d.baselineSum.Sum(nil)
	d.otherSum.Write(baseline)
	return Digest{hex.EncodeToString(baseline), hex.EncodeToString(d.otherSum.Sum(nil))}, err
}

// An Owner is a user and a group.
type Owner struct{ UID, GID int }

// A LayerWriter is a [tarfile.Writer] that takes a copy, and writes the archive of its [Layer].
type LayerWriter struct {
	digester *Digester
	archive  *tar.Writer
	owner    Owner
	// made is every file's time of change, by which [Tree.Shows] knows them.
	made time.Time

	// The baseline waits in scratch, since an archive has its size first.
	scratch *os.File
	spool   *bufio.Writer
	spooled byteCount

	index []byte
	// blob hashes the current entry as git would, and is nil if that is not in the index.
	blob hash.Hash
}

type byteCount int64

func (c *byteCount) Write(p []byte) (int, error) {
	*c += byteCount(len(p))
	return len(p), nil
}

// NewLayerWriter returns a LayerWriter to w. Scratch is an empty file, and d has not been used.
func NewLayerWriter(w io.Writer, scratch *os.File, d *Digester, owner Owner) (*LayerWriter, error) {
	l := &LayerWriter{digester: d, archive: tar.NewWriter(w), owner: owner, made: time.Now(), scratch: scratch, spool: bufio.NewWriterSize(scratch, 256<<10)}
	d.baseline = tar.NewWriter(io.MultiWriter(d.baselineSum, l.spool, &l.spooled))
	return l, l.archive.WriteHeader(&tar.Header{
		Typeflag: tar.TypeDir, Name: LayerDir, Mode: 0o700, PAXRecords: map[string]string{"SCHILY.xattr.trusted.overlay.opaque": "y"},
	})
}

// WriteHeader starts an entry.
func (l *LayerWriter) WriteHeader(h *tar.Header) error {
	l.endEntry()
	if err := l.digester.WriteHeader(h); err != nil {
		return err
	}
	if v := versionOf(h); v.Mode != patch.Absent {
		l.index = append(append(l.index, h.Name...), 0)
		for _, number := range []int64{int64(v.Mode), int64(l.spooled) - int64(len(h.Linkname)), v.Size, v.Modified.UnixNano()} {
			l.index = binary.BigEndian.AppendUint64(l.index, uint64(number))
		}
		l.blob = sha1.New()
		fmt.Fprintf(l.blob, "blob %d\x00%s", v.Size, h.Linkname)
	}
	modified := timeOf(h)
	if inRepository(h.Name) { // git rereads the files that are not older than its index
		modified = l.made
	}
	return l.archive.WriteHeader(&tar.Header{
		Typeflag: h.Typeflag, Name: path.Join(LayerDir, LayerFiles, h.Name), Linkname: h.Linkname, Mode: h.Mode, Size: h.Size,
		Uid: l.owner.UID, Gid: l.owner.GID, ModTime: modified, AccessTime: modified, ChangeTime: l.made, Format: tarfile.ExactTimes,
	})
}

func (l *LayerWriter) endEntry() {
	if l.blob != nil {
		l.index, l.blob = l.blob.Sum(l.index), nil
	}
}

// Write takes the content of the current entry.
func (l *LayerWriter) Write(p []byte) (int, error) {
	if _, err := l.digester.Write(p); err != nil {
		return 0, err
	}
	if l.blob != nil {
		l.blob.Write(p)
	}
	return l.archive.Write(p)
}

// Finish ends the archive, and returns the digest of what is in it.
func (l *LayerWriter) Finish() (Digest, error) {
	l.endEntry()
	digest, err := l.digester.Finish()
	if err := errors.Join(err, l.spool.Flush()); err != nil {
		return digest, err
	}
	add := func(name string, size int64, content io.Reader) error {
		header := &tar.Header{Typeflag: tar.TypeReg, Name: path.Join(LayerDir, name), Mode: 0o600, Size: size, ChangeTime: l.made, Format: tarfile.ExactTimes}
		return tarfile.WriteEntry(l.archive, header, content)
	}
	if err := add(LayerBaseline, int64(l.spooled), io.NewSectionReader(l.scratch, 0, int64(l.spooled))); err != nil {
		return digest, err
	}
	if err := add(LayerIndex, int64(len(l.index)), strings.NewReader(string(l.index))); err != nil {
		return digest, err
	}
	return digest, l.archive.Close()
}
