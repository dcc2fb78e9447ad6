// Package workspacecache keeps the layers that were made of local workspaces, so that another
// sandbox on the same files copies nothing. Its directory holds:
//
//	ORIGIN-CONTENT-RANDOM.ext4  a layer, which appears whole or not at all
//	lock-XX                     held while a layer is made for an origin that starts so
//
// Two layers of the same content differ in their times, and saved memory fits only one of them.
// So no name is used twice.
package workspacecache

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

// The limits on layers that no sandbox is using. They hold users' files, which may have been deleted since.
const (
	MaxUnused = time.Hour
	MaxSize   = 8 << 30
)

const suffix = ".ext4"

// format is part of every name. Change it when the same workspace should give another layer.
const format = "1"

// A Cache may be shared by any number of goroutines and processes.
type Cache struct{ dir string }

// New returns the cache in dir, which is made when it is first used.
func New(dir string) Cache { return Cache{dir} }

// A Layer is a file of the cache. It is not pruned until it is closed.
type Layer struct {
	Path string
	lock *os.File
}

// Close lets the layer be pruned, unless a sandbox names it by then.
func (l Layer) Close() { flock.Release(l.lock) }

// A Source is a workspace of which a layer is wanted.
type Source struct {
	// Origin says whose directory it is, and which. Origins share no layers.
	Origin string
	// Digest reads the workspace, and returns a name for its content in hexadecimal.
	Digest func() (string, error)
	// Write fills an empty file with a layer, and returns the same for what it wrote. Scratch is another empty file.
	Write func(layer, scratch *os.File) (string, error)
}

// Get returns a layer with what the source has now. Of those who want the same one, one makes it and the rest wait.
func (c Cache) Get(ctx context.Context, source Source) (Layer, error) {
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		return Layer{}, err
	}
	origin := fmt.Sprintf("%.16x", sha256.Sum256([]byte(format+" "+source.Origin)))
	var content string
	if len(c.list(origin)) > 0 { // or else it need not be read twice
		var err error
		content, err = source.Digest()
		if err != nil {
			return Layer{}, err
		}
		if layer, ok := c.open(ctx, origin, content); ok {
			return layer, nil
		}
	}

	turn, err := os.OpenFile(filepath.Join(c.dir, "lock-"+origin[:2]), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return Layer{}, err
	}
	defer flock.Release(turn)
	if err := flock.Wait(ctx, turn, flock.Exclusive, nil); err != nil {
		return Layer{}, err
	}
	if content == "" && len(c.list(origin)) > 0 { // it was made while we waited
		_ = unix.Flock(int(turn.Fd()), unix.LOCK_UN) // or those who wait would read one after another
		return c.Get(ctx, source)
	}
	if layer, ok := c.open(ctx, origin, content); ok {
		return layer, nil
	}
	return c.add(origin, source)
}

// list returns the layers whose names have a prefix, the most recently used first.
func (c Cache) list(prefix string) (layers []fs.FileInfo) {
	entries, _ := os.ReadDir(c.dir) // there may be none
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), prefix) || !strings.HasSuffix(entry.Name(), suffix) {
			continue
		}
		if info, err := entry.Info(); err == nil {
			layers = append(layers, info)
		}
	}
	slices.SortFunc(layers, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	return layers
}

func (c Cache) open(ctx context.Context, origin, content string) (Layer, bool) {
	for _, info := range c.list(origin + "-" + content + "-") {
		path := filepath.Join(c.dir, info.Name())
		lock, err := flock.Open(ctx, path, flock.Shared)
		if err != nil {
			continue
		}
		if err := markUsed(path); err == nil { // or else it was pruned while we waited
			return Layer{path, lock}, true
		}
		flock.Release(lock)
	}
	return Layer{}, false
}

func markUsed(path string) error { return os.Chtimes(path, time.Time{}, time.Now()) }

// add writes to files that have no names yet, so a crash leaves nothing.
func (c Cache) add(origin string, source Source) (Layer, error) {
	scratch, err := os.OpenFile(c.dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return Layer{}, err
	}
	defer scratch.Close()
	file, err := os.OpenFile(c.dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		return Layer{}, err
	}
	defer file.Close()
	content, err := source.Write(file, scratch)
	if err != nil {
		return Layer{}, err
	}
	// A VMM has a user of its own. The directory keeps all others out.
	if err := errors.Join(scratch.Truncate(0), file.Chmod(0o444), markUsed(tartree.Path(file)), file.Sync()); err != nil {
		return Layer{}, err
	}
	lock, err := flock.TryOpen(tartree.Path(file), flock.Shared)
	if err != nil {
		return Layer{}, err
	}
	path := filepath.Join(c.dir, origin+"-"+content+"-"+strings.ToLower(rand.Text()[:12])+suffix)
	if err := unix.Linkat(unix.AT_FDCWD, tartree.Path(file), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW); err != nil {
		flock.Release(lock)
		return Layer{}, &fs.PathError{Op: "link", Path: path, Err: err}
	}
	return Layer{path, lock}, nil
}

// Pruned says what Prune removed.
type Pruned struct {
	Layers int
	Bytes  int64
}

// Prune removes each layer that is not its origin's latest, those that have not been used for the given
// time or for MaxUnused, and then the least recently used until the rest are within MaxSize. It spares
// those that are open, and those that inUse returns.
func (c Cache) Prune(unusedFor time.Duration, inUse func() ([]string, error)) (pruned Pruned, err error) {
	var unwanted []fs.FileInfo
	var total int64
	seen := map[string]bool{}
	for _, info := range c.list("") {
		origin, _, _ := strings.Cut(info.Name(), "-")
		isWanted := !seen[origin] && time.Since(info.ModTime()) < min(unusedFor, MaxUnused) && total+info.Size() <= MaxSize
		seen[origin] = true
		if isWanted {
			total += info.Size()
		} else if lock, err := flock.TryOpen(filepath.Join(c.dir, info.Name()), flock.Exclusive); err == nil {
			defer flock.Release(lock) // each is held to the end
			unwanted = append(unwanted, info)
		}
	}
	if unwanted == nil {
		return pruned, nil
	}
	// A starter keeps its layer open until its sandbox names it, so this must come after the locks.
	keep, err := inUse()
	if err != nil {
		return pruned, err
	}
	for _, info := range unwanted {
		if slices.ContainsFunc(keep, func(path string) bool { return filepath.Base(path) == info.Name() }) {
			continue
		}
		if removeErr := os.Remove(filepath.Join(c.dir, info.Name())); removeErr == nil {
			pruned.Layers++
			pruned.Bytes += info.Size()
		} else if !errors.Is(removeErr, fs.ErrNotExist) {
			err = errors.Join(err, removeErr)
		}
	}
	return pruned, err
}
