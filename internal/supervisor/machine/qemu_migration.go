package machine

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// A migration stream has a header, sections that carry pages of memory, and then those
// of the devices. QEMU can leave memory out only if it shares that with a file, which a
// clone does not. So the guest's pages are taken out of the stream here, and put in a
// file that clones can map. What remains is a stream that QEMU still accepts.
const (
	migrationMagic = "QEVM\x00\x00\x00\x03"

	sectionStart   = 0x01
	sectionPart    = 0x02
	sectionEnd     = 0x03
	sectionConfig  = 0x07
	sectionCommand = 0x08
	sectionFooter  = 0x7e

	// These are in the low bits of the offset that starts each entry of a section.
	entryZeroPage  = 0x02
	entryBlocks    = 0x04
	entryPage      = 0x08
	entryLast      = 0x10
	entrySameBlock = 0x20
)

// saveMigration writes the memoryFile and machineFile of a guest with so much memory.
func saveMigration(stream io.Reader, dir string, size int64) error {
	memory, err := createSized(filepath.Join(dir, memoryFile), size)
	if err != nil {
		return err
	}
	machine, err := splitMigration(stream, memory, size)
	if err := errors.Join(err, memory.Close()); err != nil {
		return fmt.Errorf("save the VM's memory: %w", err)
	}
	return os.WriteFile(filepath.Join(dir, machineFile), machine, 0o600)
}

// splitMigration writes the guest's memory to a file that reads as zeros, and returns
// the rest of the stream. The guest must be stopped, so that no page comes twice.
func splitMigration(stream io.Reader, memory io.WriterAt, size int64) ([]byte, error) {
	s := splitter{in: bufio.NewReaderSize(stream, 1<<20), memory: memory, size: size}
	if magic := s.keep(len(migrationMagic)); s.err == nil && string(magic) != migrationMagic {
		return nil, errors.New("QEMU sent no migration stream")
	}
	for last := false; !last && s.err == nil; {
		switch kind := s.keep(1)[0]; kind {
		case sectionConfig:
			s.keep(int(min(binary.BigEndian.Uint32(s.keep(4)), pageSize)))
		case sectionCommand:
			s.keep(int(min(binary.BigEndian.Uint16(s.keep(4)[2:]), pageSize)))
		case sectionFooter:
			s.keep(4)
		case sectionStart:
			s.keep(4)
			s.keepName()
			s.keep(8)
			s.entries()
		case sectionPart, sectionEnd:
			s.keep(4)
			s.entries()
			last = kind == sectionEnd
		default:
			s.fail("a section of kind %#x", kind)
		}
	}
	s.flush()
	if s.err == nil {
		_, s.err = s.kept.ReadFrom(io.LimitReader(s.in, maxMachineSize))
	}
	if s.kept.Len() >= maxMachineSize {
		s.fail("more than %d bytes of device state", maxMachineSize)
	}
	if s.pages != size/pageSize {
		s.fail("%d of the guest's %d pages", s.pages, size/pageSize)
	}
	return s.kept.Bytes(), s.err
}

// A splitter reads a hostile stream, and keeps the first error. After that it reads zeros.
type splitter struct {
	in   *bufio.Reader
	kept bytes.Buffer
	err  error
	buf  [pageSize]byte

	// ram is the name of the guest's memory among QEMU's blocks, and block that of the last page.
	ram, block string
	memory     io.WriterAt
	size       int64
	pages      int64
	// run holds pages that are yet to be written, from the offset runAt on.
	run   []byte
	runAt int64
}

func (s *splitter) fail(format string, args ...any) {
	if s.err == nil {
		s.err = fmt.Errorf("QEMU's migration stream has "+format, args...)
	}
}

// take returns the next n bytes, at most a page. They are valid until the next call.
func (s *splitter) take(n int) []byte {
	if s.err == nil {
		_, s.err = io.ReadFull(s.in, s.buf[:n])
	}
	if s.err != nil {
		clear(s.buf[:n])
	}
	return s.buf[:n]
}

// keep is take for bytes that stay in the stream.
func (s *splitter) keep(n int) []byte {
	s.kept.Write(s.take(n))
	if s.kept.Len() >= maxMachineSize {
		s.fail("more than %d bytes of device state", maxMachineSize)
	}
	return s.buf[:n]
}

func (s *splitter) keepName() string { return string(s.keep(int(s.keep(1)[0]))) }

func (s *splitter) entries() {
	for s.err == nil {
		word := binary.BigEndian.Uint64(s.take(8))
		offset, flags := word&^(pageSize-1), word&(pageSize-1)
		switch flags &^ entrySameBlock {
		case entryLast:
			s.kept.Write(s.buf[:8])
			return
		case entryBlocks:
			s.kept.Write(s.buf[:8])
			s.blocks(offset)
		case entryZeroPage:
			s.page(word, 1)
		case entryPage:
			s.page(word, pageSize)
		default:
			s.fail("an entry with the flags %#x", flags)
		}
	}
}

// blocks reads the names and sizes of blocks until they add up to total.
func (s *splitter) blocks(total uint64) {
	for total > 0 && s.err == nil {
		name, size := s.keepName(), binary.BigEndian.Uint64(s.keep(8))
		total -= min(size, total)
		if size == uint64(s.size) {
			s.ram = name
		}
	}
}

// page reads the rest of an entry that has n bytes of content.
func (s *splitter) page(word uint64, n int) {
	if word&entrySameBlock == 0 {
		s.block = string(s.take(int(s.take(1)[0])))
	}
	if s.block != s.ram { // firmware, say
		s.kept.Write(binary.BigEndian.AppendUint64(nil, word&^entrySameBlock))
		s.kept.WriteByte(byte(len(s.block)))
		s.kept.WriteString(s.block)
		s.keep(n)
		return
	}
	offset, content := word&^(pageSize-1), s.take(n)
	s.pages++
	if offset >= uint64(s.size) || s.pages > s.size/pageSize {
		s.fail("a page that the guest does not have")
		return
	}
	if n < pageSize {
		return
	}
	if int64(offset) != s.runAt+int64(len(s.run)) || len(s.run) >= 1<<20 {
		s.flush()
		s.runAt = int64(offset)
	}
	s.run = append(s.run, content...)
}

func (s *splitter) flush() {
	if s.err == nil {
		_, s.err = s.memory.WriteAt(s.run, s.runAt)
	}
	s.run = s.run[:0]
}
