package workspace

import (
	"bytes"
	"encoding/binary"
	"strings"
)

// Tracked returns what git's index lists, and whether that could be read in full. The
// format is that of gitformat-index(5). The file may be hostile, which libraries do not expect.
func (t Tree) Tracked() (tracked Set, complete bool) {
	const headerSize = 12
	tracked = Set{}
	data := t.ReadSmall(".git/index")
	if len(data) < headerSize || string(data[:4]) != "DIRC" {
		return tracked, false
	}
	r := indexReader{rest: data[headerSize:], version: binary.BigEndian.Uint32(data[4:])}
	room := 64 << 20 // for the names, which version 4 compresses
	for range binary.BigEndian.Uint32(data[8:]) {
		if !r.next() {
			return tracked, false
		}
		name := strings.TrimSuffix(r.name, "/") // as a sparse index writes a directory
		if name == "" {
			continue // a split index has it elsewhere
		}
		room -= len(name)
		if room < 0 || len(tracked) > 2*MaxFiles || !isInside(name) {
			return tracked, false
		}
		tracked.Add(name)
	}
	return tracked, !r.isSplit()
}

type indexReader struct {
	rest    []byte
	version uint32
	name    string
}

// next reads the name of an entry.
func (r *indexReader) next() bool {
	const flagsAt, extended = 60, 0x40
	start, prefix := flagsAt+2, ""
	if len(r.rest) < start+4 {
		return false
	}
	if r.rest[flagsAt]&extended != 0 {
		start += 2
	}
	if r.version == 4 { // it says how much to drop of the last name, in two bytes at most
		drop := int(r.rest[start])
		start++
		if drop >= 0x80 {
			drop = (drop-0x80+1)<<7 + int(r.rest[start])
			start++
		}
		if drop > len(r.name) {
			return false
		}
		prefix = r.name[:len(r.name)-drop]
	}
	length := bytes.IndexByte(r.rest[start:], 0)
	end := start + length + 1
	if r.version != 4 {
		end = (end + 7) &^ 7
	}
	if length < 0 || end > len(r.rest) {
		return false
	}
	r.name, r.rest = prefix+string(r.rest[start:start+length]), r.rest[end:]
	return true
}

// isSplit looks among the extensions, which follow the entries.
func (r *indexReader) isSplit() bool {
	for rest := r.rest; len(rest) >= 8; {
		if string(rest[:4]) == "link" {
			return true
		}
		rest = rest[min(8+int(binary.BigEndian.Uint32(rest[4:])), len(rest)):]
	}
	return false
}
