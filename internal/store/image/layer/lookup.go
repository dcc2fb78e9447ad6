package layer

import (
	"encoding/binary"
	"os"
	"strings"
)

// maxRead bounds the files and directories that ReadFile reads. One extent holds far more.
const maxRead = 1 << 20

// ReadFile returns a small regular file from a filesystem that Write made, without mounting
// that. It follows no link, and has no content for a name that is anything else, such as a whiteout.
func ReadFile(f *os.File, name string) (content []byte, found bool) {
	const typeMask, regular, directory = 0o170000, 0o100000, 0o040000
	d := &disk{f: f}
	inode := d.inode(rootInode)
	for part := range strings.SplitSeq(name, "/") {
		if d.u32(inode)&typeMask != directory {
			return nil, true
		}
		number := findEntry(d.content(inode), part)
		if number == 0 {
			return nil, false
		}
		inode = d.inode(number)
	}
	if d.u32(inode)&typeMask != regular {
		return nil, true
	}
	return d.content(inode), true
}

func (d *disk) content(inode int64) []byte {
	size := d.u32(inode + iSize)
	if size > maxRead {
		return nil
	}
	return d.read(d.u32(inode+iFirstBlock)*blockSize, size)
}

// findEntry returns the number of the inode that has a name in a directory, or zero.
func findEntry(entries []byte, name string) int64 {
	const header = 8
	for len(entries) >= header {
		length, nameEnd := int(binary.LittleEndian.Uint16(entries[4:])), header+int(entries[6])
		if length < nameEnd || length > len(entries) {
			break
		}
		if string(entries[header:nameEnd]) == name {
			return int64(binary.LittleEndian.Uint32(entries))
		}
		entries = entries[length:]
	}
	return 0
}
