package gitrepo

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/zlib"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
)

// Archive adds the excerpt to an archive, as the directory dir. It stops at a file that
// reserve has no room for.
func (x *Excerpt) Archive(archive tarfile.Writer, dir string, reserve func(size int64) error) error {
	w := excerptWriter{x, archive, dir, reserve, map[string]bool{".": true}}
	for _, name := range []string{"", "/objects", "/refs/heads", "/refs/tags"} {
		if err := w.makeDir(dir + name); err != nil {
			return err
		}
	}
	files := x.plainFiles()
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if err := w.writeFile(name, files[name]); err != nil {
			return err
		}
	}
	byPack := map[*pack][]string{}
	for _, id := range slices.Sorted(maps.Keys(x.copied)) {
		at := x.copied[id]
		if at.pack != nil {
			byPack[at.pack] = append(byPack[at.pack], id)
		} else if err := w.copyLoose(id, at.file); err != nil {
			return err
		}
	}
	for _, p := range x.from.packs {
		if err := w.copyPack(p, byPack[p]); err != nil {
			return err
		}
	}
	for _, id := range slices.Sorted(maps.Keys(x.made)) {
		if err := w.writeLoose(id, x.made[id]); err != nil {
			return err
		}
	}
	return nil
}

// plainFiles returns all but the objects.
func (x *Excerpt) plainFiles() map[string][]byte {
	files := maps.Clone(x.Files)
	files["index"] = x.from.EncodeIndex(x.Index.Entries)
	files["config"] = []byte("[core]\n\trepositoryformatversion = 0\n")
	if x.from.isSHA256 {
		files["config"] = []byte("[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n")
	}
	if ignoresModesSetting().Match(x.from.Shared("config")) { // or a commit would have the modes that some file system made up
		files["config"] = append(files["config"], "[core]\n\tfilemode = false\n"...)
	}
	if x.shallow != nil {
		files["shallow"] = []byte(strings.Join(x.shallow, "\n") + "\n")
	}
	branch := x.branch
	if !strings.HasPrefix(branch, "refs/heads/") || !fs.ValidPath(branch) {
		if x.head != "" {
			files["HEAD"] = []byte(x.head + "\n")
			return files
		}
		branch = "refs/heads/main"
	}
	files["HEAD"] = []byte("ref: " + branch + "\n")
	if x.head != "" {
		files[branch] = []byte(x.head + "\n")
	}
	return files
}

type excerptWriter struct {
	*Excerpt
	archive tarfile.Writer
	dir     string
	reserve func(int64) error
	dirs    map[string]bool
}

// now does not round up, as an archive would: git rereads the files that are not older than its index.
func now() time.Time { return time.Now().Truncate(time.Second) }

func (w excerptWriter) makeDir(name string) error {
	if w.dirs[name] || len(name) < len(w.dir) {
		return nil
	}
	w.dirs[name] = true
	if err := w.makeDir(path.Dir(name)); err != nil {
		return err
	}
	return w.archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755, ModTime: now()})
}

// create starts a file, whose content is then written to the archive.
func (w excerptWriter) create(name string, size int64) error {
	name = path.Join(w.dir, name)
	if err := w.reserve(size); err != nil {
		return err
	}
	if err := w.makeDir(path.Dir(name)); err != nil {
		return err
	}
	return w.archive.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: size, ModTime: now()})
}

func (w excerptWriter) writeFile(name string, content []byte) error {
	if err := w.create(name, int64(len(content))); err != nil {
		return err
	}
	_, err := w.archive.Write(content)
	return err
}

func looseName(id string) string { return path.Join("objects", id[:2], id[2:]) }

func (w excerptWriter) copyLoose(id, name string) error {
	file, size, err := w.from.open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := w.create(looseName(id), size); err != nil {
		return err
	}
	_, err = io.Copy(w.archive, io.NewSectionReader(file, 0, size))
	return err
}

func (w excerptWriter) writeLoose(id string, o object) error {
	var stored bytes.Buffer
	if err := deflate(&stored, fmt.Sprintf("%s %d\x00", o.kind, o.size), o); err != nil {
		return err
	}
	return w.writeFile(looseName(id), stored.Bytes())
}

func deflate(w io.Writer, header string, o object) error {
	content, err := o.bytes()
	if err != nil {
		return err
	}
	deflater, _ := zlib.NewWriterLevel(w, zlib.BestSpeed) // the level is valid
	if _, err := deflater.Write(append([]byte(header), content...)); err != nil {
		return err
	}
	return deflater.Close()
}

// A copiedEntry is an entry of a new pack. Its data has that size, and is not kept in memory.
type copiedEntry struct {
	id, header   []byte
	data         func() (io.Reader, error)
	size, offset int64
	crc          uint32
}

// copyPack writes a pack with some objects of p, whose IDs are in order. Their data is copied
// as it is, but for a delta against an object that stays behind.
func (w excerptWriter) copyPack(p *pack, ids []string) error {
	if len(ids) == 0 {
		return nil
	}
	starts, err := p.offsets()
	if err != nil {
		return err
	}
	idAt := map[int64]string{}
	for _, id := range ids {
		idAt[w.copied[id].offset] = id
	}
	var entries []*copiedEntry
	for _, offset := range slices.Sorted(maps.Keys(idAt)) {
		e, err := p.entry(offset)
		next, _ := slices.BinarySearch(starts, e.dataAt)
		if err != nil || next == len(starts) {
			return errPack
		}
		copied := &copiedEntry{header: e.header(idAt[e.base]), size: starts[next] - e.dataAt}
		copied.id, _ = hex.DecodeString(idAt[offset]) // it was found by that
		copied.data = func() (io.Reader, error) { return io.NewSectionReader(p.data, e.dataAt, copied.size), nil }
		if e.base != 0 && idAt[e.base] == "" {
			copied.data = func() (io.Reader, error) { return w.makeWhole(copied, p, offset) }
			if _, err := copied.data(); err != nil {
				return err
			}
		}
		entries = append(entries, copied)
	}
	return w.writePack("objects/pack/pack-"+ids[0], entries)
}

// makeWhole returns the data of the object that a delta gives, and sets the entry's header and size.
func (w excerptWriter) makeWhole(entry *copiedEntry, p *pack, offset int64) (io.Reader, error) {
	whole, err := w.from.unpack(p, offset)
	if err != nil {
		return nil, err
	}
	var data bytes.Buffer
	err = deflate(&data, "", whole)
	entry.header, entry.size = packEntry{kind: byte(slices.Index(packedKinds[:], whole.kind)), size: whole.size}.header(""), int64(data.Len())
	return &data, err
}

// offsets returns where each entry starts, in order, and then where the last one ends.
func (p *pack) offsets() ([]int64, error) {
	if p.count() > maxInMemory/4 {
		return nil, fmt.Errorf("a pack has %d objects, which is too many", p.count())
	}
	table := make([]byte, 4*p.count())
	if _, err := p.index.ReadAt(table, p.offsetsAt()); err != nil {
		return nil, err
	}
	offsets := []int64{p.size - p.idSize}
	for word := range slices.Chunk(table, 4) {
		offsets = append(offsets, p.offset(word))
	}
	slices.Sort(offsets)
	return offsets, nil
}

// header encodes the entry's header. A delta names its base, since offsets change.
func (e packEntry) header(base string) []byte {
	if base != "" {
		e.kind = namedDelta
	}
	header := []byte{e.kind<<4 | byte(e.size&15)}
	if e.size > 15 {
		header[0] |= moreToFollow
		header = binary.AppendUvarint(header, uint64(e.size>>4))
	}
	header, _ = hex.AppendDecode(header, []byte(base)) // it was found by that
	return header
}

func (w excerptWriter) writePack(name string, entries []*copiedEntry) error {
	header := binary.BigEndian.AppendUint32([]byte("PACK\x00\x00\x00\x02"), uint32(len(entries)))
	size := int64(len(header))
	for _, e := range entries {
		e.offset, size = size, size+int64(len(e.header))+e.size
	}
	sum := w.from.newHash()
	if err := w.create(name+".pack", size+int64(sum.Size())); err != nil {
		return err
	}
	out, buffer := io.MultiWriter(w.archive, sum), make([]byte, 64<<10)
	if _, err := out.Write(header); err != nil {
		return err
	}
	for _, e := range entries {
		crc := crc32.NewIEEE()
		both := io.MultiWriter(out, crc)
		if _, err := both.Write(e.header); err != nil {
			return err
		}
		data, err := e.data()
		if err != nil {
			return err
		}
		if _, err := io.CopyBuffer(both, data, buffer); err != nil {
			return err
		}
		e.crc = crc.Sum32()
	}
	if _, err := w.archive.Write(sum.Sum(nil)); err != nil {
		return err
	}
	index := sum.Sum(packIndex(entries))
	sum.Reset()
	sum.Write(index)
	return w.writeFile(name+".idx", sum.Sum(index))
}

// packIndex returns a pack's index, less the two checksums at its end.
func packIndex(entries []*copiedEntry) []byte {
	slices.SortFunc(entries, func(a, b *copiedEntry) int { return bytes.Compare(a.id, b.id) })
	var fanOut, ids, crcs, offsets, large []byte
	for next := 1; next <= 256; next++ {
		count, _ := slices.BinarySearchFunc(entries, next, func(e *copiedEntry, first int) int { return cmp.Compare(int(e.id[0]), first) })
		fanOut = binary.BigEndian.AppendUint32(fanOut, uint32(count))
	}
	for _, e := range entries {
		word := uint32(e.offset)
		if e.offset >= largeOffset {
			word, large = uint32(largeOffset+len(large)/8), binary.BigEndian.AppendUint64(large, uint64(e.offset))
		}
		ids, crcs, offsets = append(ids, e.id...), binary.BigEndian.AppendUint32(crcs, e.crc), binary.BigEndian.AppendUint32(offsets, word)
	}
	return slices.Concat([]byte(indexMagic), fanOut, ids, crcs, offsets, large)
}
