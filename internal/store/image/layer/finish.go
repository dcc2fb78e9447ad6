package layer

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"os"
	"slices"
)

// lostFound is the directory that tar2ext4 adds to every filesystem, and lets nothing
// replace. A layer's own file or whiteout of that name is written as lostFoundStandIn,
// which is as long and which no archive can use, and renamed afterwards.
const (
	lostFound        = "lost+found"
	lostFoundStandIn = ".wh.+found"
)

// The layout of ext4 as tar2ext4 writes it, which has no checksums. Field names are
// those of the kernel's Documentation/filesystems/ext4.
const (
	blockSize      = 4096
	blocksPerGroup = 8 * blockSize
	inodeSize      = 256
	descriptorSize = 32
	rootInode      = 2
	lostFoundInode = 11

	sInodesCount     = 1024 + 0x00
	sFreeBlocksCount = 1024 + 0x0c
	sFreeInodesCount = 1024 + 0x10
	sInodesPerGroup  = 1024 + 0x28
	sLpfIno          = 1024 + 0x268

	bgBlockBitmap     = 0x00
	bgInodeBitmap     = 0x04
	bgInodeTable      = 0x08
	bgFreeBlocksCount = 0x0c
	bgFreeInodesCount = 0x0e
	bgUsedDirsCount   = 0x10

	iSize       = 0x04
	iLinksCount = 0x1a
	iFirstBlock = 0x28 + 20 // ee_start_lo of the first extent
	iFileACL    = 0x68
)

// finish corrects what tar2ext4 offers no option for. Own is the layer's own
// /lost+found, or nil.
func finish(f *os.File, own *Node) error {
	d := &disk{f: f}
	if !own.isDir() {
		d.removeLostFound()
		if own != nil {
			d.renameStandIn()
		}
	}
	perGroup := d.u32(sInodesPerGroup)
	for g := int64(0); d.err == nil && g*perGroup < d.u32(sInodesCount); g++ {
		// The bits past a group's last inode must be set.
		d.write(d.table(g, bgInodeBitmap)+perGroup/8, bytes.Repeat([]byte{0xff}, int(blockSize-perGroup/8)))
		for inode := range slices.Chunk(d.read(d.table(g, bgInodeTable), perGroup*inodeSize), inodeSize) {
			if block := binary.LittleEndian.Uint32(inode[iFileACL:]); block != 0 {
				d.sortXattrs(int64(block) * blockSize)
			}
		}
	}
	return d.err
}

// removeLostFound deletes the empty directory, which would show in the sandbox.
func (d *disk) removeLostFound() {
	root, inode := d.inode(rootInode), d.inode(lostFoundInode)
	// It has the lowest inode, so its entry follows "." and "..", of 12 bytes each.
	d.write(d.u32(root+iFirstBlock)*blockSize+24, make([]byte, 4))
	d.add16(root+iLinksCount, -1)

	block := d.u32(inode + iFirstBlock)
	d.clearBit(d.table(block/blocksPerGroup, bgBlockBitmap), block%blocksPerGroup)
	d.add16(descriptor(block/blocksPerGroup)+bgFreeBlocksCount, 1)
	d.increment32(sFreeBlocksCount)

	d.write(inode, make([]byte, inodeSize))
	d.clearBit(d.table(0, bgInodeBitmap), lostFoundInode-1)
	d.add16(descriptor(0)+bgFreeInodesCount, 1)
	d.add16(descriptor(0)+bgUsedDirsCount, -1)
	d.increment32(sFreeInodesCount)
	d.write(sLpfIno, make([]byte, 4))
}

func (d *disk) renameStandIn() {
	root := d.inode(rootInode)
	start := d.u32(root+iFirstBlock) * blockSize
	entries := d.read(start, d.u32(root+iSize)) // a directory's blocks are contiguous
	for at := 0; at < len(entries) && d.err == nil; at += int(binary.LittleEndian.Uint16(entries[at+4:])) {
		if name := entries[at+8:][:entries[at+6]]; string(name) == lostFoundStandIn {
			d.write(start+int64(at)+8, []byte(lostFound))
		}
	}
}

// sortXattrs orders a block of extended attributes by namespace, length and name.
// Linux stops searching at the first entry past the one it wants, and tar2ext4's
// order is not that one.
func (d *disk) sortXattrs(block int64) {
	const header, fixed = 32, 16
	var entries [][]byte
	for rest := d.read(block+header, blockSize-header); binary.LittleEndian.Uint32(rest) != 0; {
		size := fixed + (int(rest[0])+3)&^3
		entries, rest = append(entries, rest[:size]), rest[size:]
	}
	slices.SortFunc(entries, func(a, b []byte) int {
		return cmp.Or(cmp.Compare(a[1], b[1]), cmp.Compare(a[0], b[0]), bytes.Compare(a[fixed:], b[fixed:]))
	})
	d.write(block+header, slices.Concat(entries...))
}

// A disk edits a filesystem in place. After an error it reads zeros and writes nothing.
type disk struct {
	f   *os.File
	err error
}

func descriptor(group int64) int64 { return blockSize + group*descriptorSize }

// table returns the offset of a group's bitmap or inode table.
func (d *disk) table(group, field int64) int64 { return d.u32(descriptor(group)+field) * blockSize }

// inode returns the offset of an inode.
func (d *disk) inode(number int64) int64 {
	perGroup := max(d.u32(sInodesPerGroup), 1) // it is zero after an error
	return d.table((number-1)/perGroup, bgInodeTable) + (number-1)%perGroup*inodeSize
}

func (d *disk) read(at, size int64) []byte {
	b := make([]byte, size)
	if d.err == nil {
		_, d.err = d.f.ReadAt(b, at)
	}
	return b
}

func (d *disk) write(at int64, b []byte) {
	if d.err == nil {
		_, d.err = d.f.WriteAt(b, at)
	}
}

func (d *disk) u32(at int64) int64 { return int64(binary.LittleEndian.Uint32(d.read(at, 4))) }

func (d *disk) increment32(at int64) {
	d.write(at, binary.LittleEndian.AppendUint32(nil, uint32(d.u32(at)+1)))
}

func (d *disk) add16(at int64, delta int16) {
	d.write(at, binary.LittleEndian.AppendUint16(nil, binary.LittleEndian.Uint16(d.read(at, 2))+uint16(delta)))
}

func (d *disk) clearBit(bitmap, bit int64) {
	d.write(bitmap+bit/8, []byte{d.read(bitmap+bit/8, 1)[0] &^ (1 << (bit % 8))})
}
