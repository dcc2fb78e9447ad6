package kernel

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/cespare/xxhash/v2"

	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/initramfs"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

// Boot names the files of a guest. They are world-readable and never change.
type Boot struct {
	// Kernel is the bzImage. The ELF inside it would boot sooner, but always at one
	// address: it is the bzImage's decompressor that does KASLR.
	Kernel    string
	Initramfs string
	// Unpacked is that ELF, for its type information. The file is empty if we cannot unpack it.
	Unpacked string
}

// Prepare makes the files that boot k into init, or finds them in cacheDir. Any
// number of processes may share a cacheDir; one of them does the work.
//
// The initramfs holds /init, /dev/console and, as /modules/NN-name.ko, the named
// modules and their dependencies, to be loaded in name order. Modules that are built
// in are left out. A missing one is an error, unless its name ends in "?".
func (k Kernel) Prepare(cacheDir string, init []byte, modules []string) (Boot, error) {
	return k.PrepareLazily(cacheDir, Digest(init), func() ([]byte, error) { return init, nil }, modules)
}

// Digest identifies an init. Every input is the operator's, so it need not resist forgery.
func Digest(init []byte) string { return fmt.Sprintf("%016x", xxhash.Sum64(init)) }

// PrepareLazily is Prepare for an init whose [Digest] is known. It reads that only to make an initramfs.
func (k Kernel) PrepareLazily(cacheDir, digest string, readInit func() ([]byte, error), modules []string) (Boot, error) {
	info, err := os.Stat(k.Image)
	if err != nil {
		return Boot{}, fmt.Errorf("prepare kernel %s: %w", k.Release, err)
	}
	kernelKey := xxhash.Sum64String(fmt.Sprintln(k.Image, k.Release, info.Size(), info.ModTime().UnixNano()))
	initramfsKey := xxhash.Sum64String(fmt.Sprintln(kernelKey, k.Modules, modules, digest))
	boot := Boot{
		Kernel:    filepath.Join(cacheDir, fmt.Sprintf("vmlinuz-%016x", kernelKey)),
		Unpacked:  filepath.Join(cacheDir, fmt.Sprintf("vmlinux-%016x", kernelKey)),
		Initramfs: filepath.Join(cacheDir, fmt.Sprintf("initramfs-%016x", initramfsKey)),
	}

	err = writeOnce(boot.Initramfs, func(w io.Writer) error {
		files, err := k.moduleFiles(modules)
		if err != nil {
			return err
		}
		init, err := readInit()
		if err != nil {
			return err
		}
		return initramfs.Write(w, append(files, initramfs.File{Name: "init", Mode: 0o755, Data: init}))
	})
	if err != nil {
		return Boot{}, fmt.Errorf("prepare kernel %s: %w", k.Release, err)
	}
	for path, convert := range map[string]func([]byte) []byte{boot.Kernel: bytes.Clone, boot.Unpacked: unpack} {
		err := writeOnce(path, func(w io.Writer) error {
			image, err := os.ReadFile(k.Image)
			if err != nil {
				return err
			}
			_, err = w.Write(convert(image))
			return err
		})
		if err != nil {
			return Boot{}, fmt.Errorf("prepare kernel %s: %w", k.Release, err)
		}
	}
	return boot, nil
}

// writeOnce writes the file at path unless it exists. The lock on its directory only
// saves work: it is the rename that keeps a partial file from being seen.
func writeOnce(path string, fill func(io.Writer) error) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	lock, err := flock.BlockOpen(filepath.Dir(path), flock.Exclusive)
	if err != nil {
		return fmt.Errorf("lock %s: %w", filepath.Dir(path), err)
	}
	defer lock.Close()
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	return atomicfile.Write(path, 0o644, fill)
}
