package machine

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// format makes an empty filesystem in a file of zeros. Only the first of each size is made by
// mkfs. That leaves its [blank] in cacheDir, for the others to copy.
func format(ctx context.Context, path string, size plan.Size, cacheDir string) error {
	options := formatOptions(size)
	recipe := sha256.Sum256(fmt.Appendf(nil, "%d %q", size, options))
	cached := filepath.Join(cacheDir, fmt.Sprintf("blank-%x", recipe[:12]))
	if b, ok := readBlank(cached); ok {
		return b.writeTo(path)
	}
	if err := mkfs(ctx, path, options...); err != nil {
		return err
	}
	_ = storeBlank(ctx, cached, path, size) // without it, the next disk is only slower
	return nil
}

// formatOptions give a filesystem a small journal, so that a mount after a crash finds all that
// was synced. It has no spare superblock, since no program ever repairs it. Its checksums have a
// seed of their own, so that a copy can have another UUID.
func formatOptions(size plan.Size) []string {
	journal := min(max(size/128, 4*plan.MiB), 64*plan.MiB) // ext4 takes no less
	return []string{
		"-O", "has_journal,^resize_inode,sparse_super2,metadata_csum,metadata_csum_seed", "-J", fmt.Sprintf("size=%d", journal/plan.MiB),
		"-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0",
	}
}

// A blank is the pages of an empty filesystem that are not all zeros, in order, each after its
// offset. Its file ends with a digest of them and of its name.
type blank []byte

const (
	offsetSize = 8
	entrySize  = offsetSize + pageSize
)

// WriteAt adds whole pages.
func (b *blank) WriteAt(pages []byte, at int64) (int, error) {
	for page := range slices.Chunk(pages, pageSize) {
		*b = append(binary.LittleEndian.AppendUint64(*b, uint64(at)), page...)
		at += pageSize
	}
	return len(pages), nil
}

func (b *blank) digest(path string) []byte {
	h := sha256.New()
	h.Write([]byte(filepath.Base(path)))
	h.Write(*b)
	return h.Sum(nil)
}

// storeBlank saves a disk that has never been mounted.
func storeBlank(ctx context.Context, path, disk string, size plan.Size) error {
	source, err := os.Open(disk)
	if err != nil {
		return err
	}
	defer source.Close()
	var b blank
	if err := copyData(ctx, &b, source, int64(size)); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return atomicfile.WriteFile(path, slices.Concat(b, b.digest(path)), 0o600)
}

// readBlank reports false if the file is missing or damaged.
func readBlank(path string) (*blank, bool) {
	data, err := os.ReadFile(path)
	if err != nil || len(data) < entrySize+sha256.Size || len(data)%entrySize != sha256.Size {
		return nil, false
	}
	b := blank(data[:len(data)-sha256.Size])
	return &b, bytes.Equal(data[len(b):], b.digest(path))
}

// writeTo copies the blank over a file of zeros. It is durable once the guest first flushes its disk.
func (b *blank) writeTo(path string) (err error) {
	disk, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, disk.Close()) }()
	renewIdentity((*b)[offsetSize:entrySize])
	for entry := range slices.Chunk(*b, entrySize) {
		if _, err := disk.WriteAt(entry[offsetSize:], int64(binary.LittleEndian.Uint64(entry))); err != nil {
			return fmt.Errorf("format the sandbox's disk: %w", err)
		}
	}
	return nil
}

// renewIdentity gives an empty ext4 filesystem, in its first page, the random values that mkfs would.
func renewIdentity(page []byte) {
	const uuid, hashSeed, checksum = 0x68, 0xec, 0x3fc
	superblock := page[1024:2048]
	_, _ = rand.Read(superblock[uuid:][:16]) // it never fails
	_, _ = rand.Read(superblock[hashSeed:][:16])
	binary.LittleEndian.PutUint32(superblock[checksum:], ^crc32.Checksum(superblock[:checksum], crc32.MakeTable(crc32.Castagnoli)))
}
