package gitrepo

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io/fs"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// An Index is git's index, as in gitformat-index(5), without its extensions.
type Index struct {
	Entries []IndexEntry
	// Written is when its file was.
	Written time.Time
	// IsSplit says that git has split the index, so that the entries are only those of HEAD.
	IsSplit bool
}

// An IndexEntry is a file that git tracks.
type IndexEntry struct {
	Path string
	Entry
	Stat
	// flags has the stage in a merge, and extended the rest.
	flags, extended uint16
}

// A Stat is what a file was like when git last found it to be the same as its entry.
type Stat struct {
	Changed, Modified       Timestamp
	Device, Inode, FileMode uint32
	UID, GID, Size          uint32
}

// words returns the fields in the index's order.
func (s *Stat) words() [statSize / 4]*uint32 {
	return [...]*uint32{
		&s.Changed.Seconds, &s.Changed.Nanoseconds, &s.Modified.Seconds, &s.Modified.Nanoseconds, &s.Device, &s.Inode, &s.FileMode, &s.UID, &s.GID, &s.Size,
	}
}

// A Timestamp is a time as the index has it.
type Timestamp struct{ Seconds, Nanoseconds uint32 }

// TimestampOf converts a time.
func TimestampOf(t time.Time) Timestamp { return Timestamp{uint32(t.Unix()), uint32(t.Nanosecond())} }

const (
	statSize        = 40
	nameMask        = 0xfff
	stageMask       = 0x3000
	hasExtended     = 0x4000
	assumeUnchanged = 0x8000
	skipWorkTree    = 0x4000
)

// IsSparse reports whether a sparse checkout leaves the file out of the work tree.
func (e IndexEntry) IsSparse() bool { return e.extended&skipWorkTree != 0 }

// IsConflict reports whether the entry is one side of a merge that is not resolved.
func (e IndexEntry) IsConflict() bool { return e.flags&stageMask != 0 }

// IsOverlooked reports whether git has been told to take no notice of changes to the file.
func (e IndexEntry) IsOverlooked() bool { return e.IsSparse() || e.flags&assumeUnchanged != 0 }

// IsClean reports whether git would take a file to be the same as its entry without reading
// it. That is how to tell for a file that git converts, such as one in LFS.
func (i Index) IsClean(e IndexEntry, info fs.FileInfo) bool {
	return !e.IsConflict() && e.Size != 0 && e.Size == uint32(info.Size()) && e.Modified == TimestampOf(info.ModTime()) &&
		info.ModTime().Before(i.Written) // or it may have changed again within the clock's tick
}

var errIndex = errors.New("the index is damaged, split or too large")

// Index reads the index. In place of one that cannot be read, it returns the files of HEAD.
func (r *Repo) Index() Index {
	info, err := r.root.Stat(r.dir + "/index")
	if err == nil {
		if entries, err := r.parseIndex(r.read(r.dir + "/index")); err == nil {
			return Index{Entries: entries, Written: info.ModTime()}
		}
	}
	shared, _ := fs.Glob(r.root.FS(), path.Join(r.dir, "sharedindex.*")) // the pattern is valid
	index := Index{IsSplit: err == nil && len(shared) > 0}
	commit, _ := r.head(r.dir)
	files, _ := r.Files(commit) // if that fails too, nothing is known to be tracked
	for name, e := range files {
		index.Entries = append(index.Entries, IndexEntry{Path: name, Entry: e})
	}
	slices.SortFunc(index.Entries, func(a, b IndexEntry) int { return strings.Compare(a.Path, b.Path) })
	return index
}

func (r *Repo) parseIndex(data []byte) (entries []IndexEntry, err error) {
	const headerSize = 12
	if len(data) < headerSize || string(data[:4]) != "DIRC" {
		return nil, errIndex
	}
	version, rest := binary.BigEndian.Uint32(data[4:]), data[headerSize:]
	room, last := maxInMemory, "" // room is for the names, which version 4 compresses
	count := binary.BigEndian.Uint32(data[8:])
	entries = slices.Grow(entries, min(int(count), len(rest)/(statSize+r.idSize())))
	for range count {
		e, size := r.parseIndexEntry(rest, version, last)
		name := strings.TrimSuffix(e.Path, "/")
		room -= len(name)
		if size == 0 || room < 0 || len(entries) > maxEntries || !filepath.IsLocal(name) || path.Clean(name) != name || name == "." {
			return nil, errIndex
		}
		rest, last = rest[size:], e.Path
		if e.Mode != dirMode {
			entries = append(entries, e)
			continue
		}
		below, err := r.Diff("", e.ID) // a sparse index has a whole directory as one entry
		if err != nil {
			return nil, err
		}
		for _, c := range below {
			entries = append(entries, IndexEntry{Path: name + "/" + c.Path, Entry: c.New, extended: skipWorkTree})
		}
	}
	for len(rest) >= 8+r.idSize() {
		if string(rest[:4]) == "link" {
			return nil, errIndex
		}
		rest = rest[min(8+int(binary.BigEndian.Uint32(rest[4:])), len(rest)):]
	}
	return entries, nil
}

// parseIndexEntry returns an entry and its size, which is zero if it is malformed.
func (r *Repo) parseIndexEntry(data []byte, version uint32, last string) (e IndexEntry, size int) {
	at := statSize + r.idSize()
	if len(data) < at+12 { // the checksum follows even the last
		return e, 0
	}
	for i, word := range e.words() {
		*word = binary.BigEndian.Uint32(data[4*i:])
	}
	e.Entry = Entry{canonical(patch.Mode(e.FileMode)), hex.EncodeToString(data[statSize:at])}
	e.flags = binary.BigEndian.Uint16(data[at:])
	at += 2
	if e.flags&hasExtended != 0 {
		e.extended = binary.BigEndian.Uint16(data[at:])
		at += 2
	}
	if version == 4 { // it says how much to drop of the last name
		drop, n := offsetNumber(data[at : at+4])
		if drop > int64(len(last)) {
			return e, 0
		}
		e.Path, at = last[:len(last)-int(drop)], at+n
	}
	length := bytes.IndexByte(data[at:], 0)
	size = at + length + 1
	if version != 4 {
		size = (size + 7) &^ 7
	}
	if length < 0 || size > len(data) {
		return e, 0
	}
	e.Path += string(data[at : at+length])
	return e, size
}

// EncodeIndex returns the content of an index with these entries, which must be in order.
func (r *Repo) EncodeIndex(entries []IndexEntry) []byte {
	version := uint32(2)
	if slices.ContainsFunc(entries, func(e IndexEntry) bool { return e.extended != 0 }) {
		version = 3
	}
	data := binary.BigEndian.AppendUint32([]byte("DIRC"), version)
	data = binary.BigEndian.AppendUint32(data, uint32(len(entries)))
	for _, e := range entries {
		start := len(data)
		e.FileMode = uint32(e.Mode)
		for _, word := range e.words() {
			data = binary.BigEndian.AppendUint32(data, *word)
		}
		data, _ = hex.AppendDecode(data, []byte(e.ID)) // it was encoded here
		flags := e.flags&stageMask | uint16(min(len(e.Path), nameMask))
		if e.extended == 0 {
			data = binary.BigEndian.AppendUint16(data, flags)
		} else {
			data = binary.BigEndian.AppendUint32(data, uint32(flags|hasExtended)<<16|uint32(e.extended))
		}
		data = append(data, e.Path...)
		data = append(data, make([]byte, 8-(len(data)-start)%8)...)
	}
	sum := r.newHash()
	sum.Write(data)
	return sum.Sum(data)
}

// WriteIndex replaces the content of the index.
func (r *Repo) WriteIndex(entries []IndexEntry) error {
	return r.root.WriteFile(r.dir+"/index", r.EncodeIndex(entries), 0o644)
}
