package kernel

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"regexp"
)

// Offsets in a bzImage, from the kernel's Documentation/arch/x86/boot.rst.
const (
	setupSectorsAt  = 0x1f1
	magicAt         = 0x202
	versionAt       = 0x20e
	payloadOffsetAt = 0x248
	payloadLengthAt = 0x24c
	headerEnd       = 0x250

	sectorSize   = 512
	maxSetupSize = 64 << 10 // the version string lies within it
)

var (
	le = binary.LittleEndian

	// A release becomes part of paths, so it is matched strictly.
	setupRelease  = regexp.MustCompile(`^(\d[\w.+~-]*) `)
	bannerRelease = regexp.MustCompile(`Linux version (\d[\w.+~-]*) `)
)

func isBzImage(b []byte) bool {
	return len(b) >= headerEnd && bytes.HasPrefix(b[magicAt:], []byte("HdrS"))
}

// readRelease returns the release that an image states for itself.
func readRelease(image string) (string, error) {
	if info, err := os.Stat(image); err == nil && !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file", image)
	}
	f, err := os.Open(image)
	if err != nil {
		return "", err
	}
	defer f.Close()
	head, err := io.ReadAll(io.LimitReader(f, maxSetupSize))
	if err != nil {
		return "", err
	}
	var match [][]byte
	if isBzImage(head) {
		at := min(sectorSize+int(le.Uint16(head[versionAt:])), len(head))
		match = setupRelease.FindSubmatch(head[at:])
	} else if e, err := elf.NewFile(f); err == nil && e.Machine == elf.EM_X86_64 && e.Section(".rodata") != nil {
		rodata, err := e.Section(".rodata").Data()
		if err != nil {
			return "", fmt.Errorf("read %s: %w", image, err)
		}
		match = bannerRelease.FindSubmatch(rodata)
	}
	if match == nil {
		return "", fmt.Errorf("%s is not an x86-64 Linux kernel", image)
	}
	return string(match[1]), nil
}

// fastest returns the form of an image that boots soonest. That is the ELF inside a
// bzImage, which spares the guest decompressing itself, provided that we can unpack
// it and a VMM can enter it. Otherwise it is the image as it stands.
func fastest(image []byte) []byte {
	if !isBzImage(image) {
		return image
	}
	start := (int(image[setupSectorsAt])+1)*sectorSize + int(le.Uint32(image[payloadOffsetAt:]))
	end := start + int(le.Uint32(image[payloadLengthAt:]))
	if end > len(image) || end-start < 4 {
		return image
	}
	// The payload ends with its unpacked size, which only gzip counts as part of the
	// stream. Reading exactly that much keeps the other decoders away from it.
	size := le.Uint32(image[end-4:])
	r, err := decompressor(image[start:end])
	if err != nil {
		return image
	}
	defer r.Close()
	vmlinux := make([]byte, min(size, maxUnpacked))
	if _, err := io.ReadFull(r, vmlinux); err != nil || size > maxUnpacked || !hasPVHEntry(vmlinux) {
		return image
	}
	return vmlinux
}

// hasPVHEntry reports whether vmlinux has the note through which VMMs boot an ELF.
func hasPVHEntry(vmlinux []byte) bool {
	const phys32Entry = "\x12\x00\x00\x00Xen\x00" // a note's type, XEN_ELFNOTE_PHYS32_ENTRY, and owner
	e, err := elf.NewFile(bytes.NewReader(vmlinux))
	if err != nil {
		return false
	}
	for _, p := range e.Progs {
		if p.Type != elf.PT_NOTE {
			continue
		}
		if notes, err := io.ReadAll(p.Open()); err == nil && bytes.Contains(notes, []byte(phys32Entry)) {
			return true
		}
	}
	return false
}
