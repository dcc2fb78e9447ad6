package gitrepo

import (
	"bytes"
	"compress/zlib"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sort"
)

// A pack is a pack file with its index of version 2, as in gitformat-pack(5).
type pack struct {
	data, index  *os.File
	size, idSize int64
	// fanOut counts the objects whose first byte is at most each value.
	fanOut [256]uint32
}

const (
	indexMagic   = "\xfftOc\x00\x00\x00\x02"
	indexIDsAt   = 8 + 256*4
	largeOffset  = 1 << 31
	offsetDelta  = 6
	namedDelta   = 7
	moreToFollow = 0x80
)

var (
	packedKinds = [8]string{1: "commit", 2: "tree", 3: "blob", 4: "tag"}
	errPack     = errors.New("a pack is damaged")
)

func (r *Repo) openPack(name string) (*pack, error) {
	index, indexSize, err := r.open(name + ".idx")
	if err != nil {
		return nil, err
	}
	p := &pack{index: index, idSize: int64(r.idSize())}
	header := make([]byte, indexIDsAt)
	_, _ = index.ReadAt(header, 0) // a short one fails the next test
	_, _ = binary.Decode(header[len(indexMagic):], binary.BigEndian, &p.fanOut)
	if !bytes.HasPrefix(header, []byte(indexMagic)) || p.offsetsAt()+4*p.count() > indexSize {
		return nil, errors.Join(fmt.Errorf("%s.idx is not an index of version 2", name), index.Close())
	}
	p.data, p.size, err = r.open(name + ".pack")
	if err != nil {
		return nil, errors.Join(err, index.Close())
	}
	return p, nil
}

func (p *pack) count() int64     { return int64(p.fanOut[255]) }
func (p *pack) offsetsAt() int64 { return indexIDsAt + p.count()*(p.idSize+4) }

func (p *pack) find(id []byte) (offset int64, found bool) {
	first := 0
	if id[0] > 0 {
		first = int(p.fanOut[id[0]-1])
	}
	// IDs are spread evenly, so one read near the likely place mostly has all that the search looks at.
	const window = 64
	count := max(0, int(p.fanOut[id[0]])-first)
	start := max(0, count*int(binary.BigEndian.Uint16(id[1:]))>>16-window/2)
	var buffer [window * sha256.Size]byte
	read := func(i, n int) []byte {
		ids := buffer[:n*int(p.idSize)]
		_, _ = p.index.ReadAt(ids, indexIDsAt+int64(first+i)*p.idSize) // then it is not found
		return ids
	}
	near := read(start, min(window, count-start))
	i, found := sort.Find(len(near)/int(p.idSize), func(i int) int { return bytes.Compare(id, near[i*int(p.idSize):][:p.idSize]) })
	if found {
		i += start
	} else if count > window/2 {
		i, found = sort.Find(count, func(i int) int { return bytes.Compare(id, read(i, 1)) })
	}
	if !found {
		return 0, false
	}
	var word [4]byte
	_, _ = p.index.ReadAt(word[:], p.offsetsAt()+4*int64(first+i)) // no entry is at offset 0
	return p.offset(word[:]), true
}

// offset decodes an entry of the index's table of offsets.
func (p *pack) offset(word []byte) int64 {
	small := int64(binary.BigEndian.Uint32(word))
	if small < largeOffset {
		return small
	}
	var large [8]byte
	_, _ = p.index.ReadAt(large[:], p.offsetsAt()+4*p.count()+8*(small-largeOffset)) // no entry is at offset 0
	return int64(binary.BigEndian.Uint64(large[:]))
}

// A packEntry is an object, or a delta against the entry at base.
type packEntry struct {
	kind               byte
	size, base, dataAt int64
}

func (p *pack) entry(offset int64) (packEntry, error) {
	var header [64]byte
	if n, _ := p.data.ReadAt(header[:], offset); n == 0 || offset == 0 {
		return packEntry{}, errPack
	}
	e, used := packEntry{kind: header[0] >> 4 & 7, size: int64(header[0] & 15)}, 1
	if header[0]&moreToFollow != 0 {
		high, n := binary.Uvarint(header[1:9])
		if n <= 0 {
			return e, errPack
		}
		e.size, used = e.size|int64(high)<<4, 1+n
	}
	switch e.kind {
	case offsetDelta:
		distance, n := offsetNumber(header[used : used+8])
		e.base, used = offset-distance, used+n
	case namedDelta:
		e.base, _ = p.find(header[used : used+int(p.idSize)])
		used += int(p.idSize)
	}
	if packedKinds[e.kind] == "" && e.base <= 0 {
		return e, errPack
	}
	e.dataAt = offset + int64(used)
	return e, nil
}

// offsetNumber decodes the variable-length number of packs and indexes, and returns its length.
func offsetNumber(data []byte) (value int64, length int) {
	value = -1
	for _, b := range data {
		value, length = (value+1)<<7|int64(b&^moreToFollow), length+1
		if b&moreToFollow == 0 {
			break
		}
	}
	return value, length
}

func (p *pack) inflate(e packEntry) object {
	return object{packedKinds[e.kind], e.size, func() (io.ReadCloser, error) {
		return zlib.NewReader(io.NewSectionReader(p.data, e.dataAt, p.size))
	}}
}

// A baseCache keeps recent results of deltas, on which the next ones often build.
type baseCache struct {
	objects map[location]object
	size    int64
}

func (c *baseCache) add(at location, o object) {
	const maxSize = 16 << 20
	c.size += o.size + 256
	if c.objects == nil || c.size > maxSize {
		c.objects, c.size = map[location]object{}, o.size
	}
	c.objects[at] = o
}

func (r *Repo) unpack(p *pack, offset int64) (object, error) {
	const maxChain, maxUnpacked = 4096, 4 << 30
	var deltas []int64
	o, ready := r.bases.objects[location{pack: p, offset: offset}]
	for !ready {
		e, err := p.entry(offset)
		if err != nil || len(deltas) > maxChain {
			return o, errPack
		}
		if e.base == 0 {
			o = p.inflate(e)
			break
		}
		deltas, offset = append(deltas, offset), e.base
		o, ready = r.bases.objects[location{pack: p, offset: offset}]
	}
	room := int64(maxUnpacked)
	for _, at := range slices.Backward(deltas) {
		room -= o.size
		if room < 0 {
			return o, errors.New("an object takes too much work to unpack")
		}
		e, entryErr := p.entry(at)
		base, baseErr := o.bytes()
		if err := errors.Join(entryErr, baseErr); err != nil {
			return o, err
		}
		delta, err := p.inflate(e).bytes()
		if err != nil {
			return o, err
		}
		content, err := applyDelta(base, delta)
		if err != nil {
			return o, err
		}
		o = inMemory(o.kind, content)
		r.bases.add(location{pack: p, offset: at}, o)
	}
	return o, nil
}

func applyDelta(base, delta []byte) ([]byte, error) {
	r := bytes.NewBuffer(delta)
	_, baseErr := binary.ReadUvarint(r)
	size, err := binary.ReadUvarint(r)
	if baseErr != nil || err != nil {
		return nil, errPack
	}
	if size > maxInMemory {
		return nil, fmt.Errorf("an object of %d bytes is too large to unpack", size)
	}
	// number reads the bytes of a number that the bits of present announce.
	number := func(present byte) (n int) {
		for i := range 4 {
			if present>>i&1 != 0 {
				b, _ := r.ReadByte() // a delta that ends here gives the wrong size
				n |= int(b) << (8 * i)
			}
		}
		return n
	}
	result := make([]byte, 0, size)
	for r.Len() > 0 && len(result) <= int(size) {
		op, _ := r.ReadByte() // there is one
		if op < 0x80 {
			result = append(result, r.Next(int(op))...)
			continue
		}
		from, length := number(op&15), number(op>>4&7)
		if length == 0 {
			length = 1 << 16
		}
		if from+length > len(base) {
			return nil, errPack
		}
		result = append(result, base[from:from+length]...)
	}
	if len(result) != int(size) {
		return nil, errPack
	}
	return result, nil
}
