// Package image turns container images into read-only ext4 files, one for each layer,
// and caches them for all the processes of a host.
//
// A store's directory holds:
//
//	layers/    the filesystems and their outlines, named by content that was hashed here
//	receipts/  empty files, each recording that a source has delivered a layer's bytes
//	images/    the result of each pull, by source and digest, what each tag last named,
//	           and hints about registries' handshakes and the pauses that they ask for
//	work/      a locked directory for each job in progress
//
// Everything outside work/ appears whole or not at all, and can be made again.
package image

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
	"unicode"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// MaxLayers is the most files that an Image has. Each is a disk of the sandbox.
const MaxLayers = 16

// An Image is ready to be mounted.
type Image struct {
	// Digest is that of the index or manifest that the reference named. For a Docker
	// archive it is the image ID, and for a directory that of its contents as a tar.
	Digest string `json:"digest"`
	// Layers are the absolute paths of 1 to MaxLayers different ext4 files, lowest first,
	// to be stacked with overlayfs. They may hold device nodes: mount them nodev.
	Layers []string `json:"layers"`
	Config Config   `json:"config"`
	// Changes are what sandboxes have added to the image of that digest, oldest first.
	Changes []Change `json:"changes,omitempty"`
	// Mounts are other images that a sandbox has beside this one. They go wherever it goes.
	Mounts []Mount `json:"mounts,omitempty"`
	// Workspace is set if the last of the Layers is no part of the image, and holds one sandbox's
	// workspace. That one may be beyond MaxLayers.
	Workspace Workspace `json:"workspace,omitzero"`
}

// A Mount is an image that was pulled flat, and its place in a sandbox.
type Mount struct {
	Path   string `json:"path"`
	Ref    string `json:"ref"`
	Digest string `json:"digest"`
	// File is the absolute path of its ext4 filesystem.
	File string `json:"file"`
}

// A Change is what one sandbox wrote.
type Change struct {
	// Archive is the path of an OCI layer, compressed with zstd.
	Archive string `json:"archive"`
	DiffID  string `json:"diff_id"`
	// Below is how many of the image's Layers lie under the one that has this change.
	Below int `json:"below"`
	// Private are the paths that only the sandbox's own task may see, such as its inputs.
	Private []string `json:"private,omitempty"`
}

// Config is how the image asks to be run.
type Config = control.ImageConfig

// A Store is a cache of images. Any number of goroutines and processes may share
// its directory.
type Store struct {
	// RootCAs verifies registries, as in tls.Config: nil means the system's, and a pool
	// that adds to them starts as x509.SystemCertPool. Set it before the first Pull.
	RootCAs *x509.CertPool
	// Anonymous pulls without Docker's credentials, and without the images that they
	// have brought into the cache. Set it before the first Pull.
	Anonymous bool
	// Flat gives each image as one layer with no whiteouts, which can be mounted without
	// overlayfs. Set it before the first Pull.
	Flat bool
	// Mirrors are asked, in order, before the registries that they mirror.
	Mirrors []Mirror
	// Limit is how many bytes of layers Prune leaves, if it is positive.
	Limit int64

	dir   string
	stall time.Duration // how long a registry may be silent
}

// NewStore returns the store in dir, which is made when it is first used.
func NewStore(dir string) *Store {
	if abs, err := filepath.Abs(dir); err == nil {
		dir = abs
	}
	return &Store{dir: dir, stall: time.Minute}
}

// Pull returns the image that ref names, fetching and converting what the store lacks.
// Ref is a registry reference, oci:DIR[:TAG], docker-archive:FILE or dir:PATH.
//
// Progress may be nil. It is called a few times a second at most, never concurrently
// or after Pull has returned, and not at all for a cached image unless a source fails.
func (s *Store) Pull(ctx context.Context, ref string, progress func(Progress)) (Image, error) {
	p := &pull{Store: s, began: time.Now(), meter: &meter{report: progress, now: Progress{Ref: ref}}}
	defer p.meter.stop()
	img, err := p.run(ctx, ref)
	switch {
	case err == nil:
		p.meter.finish()
		return img, nil
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		err = fmt.Errorf("the disk that holds %s is full; free some space, or run `paddock gc`: %w", s.dir, err)
	}
	return Image{}, fmt.Errorf("pull %s: %w", ref, printableError{err})
}

// A pull is one call of Pull.
type pull struct {
	*Store
	began time.Time
	meter *meter
}

func (p *pull) run(ctx context.Context, ref string) (Image, error) {
	if err := ctx.Err(); err != nil {
		return Image{}, err
	}
	for _, sub := range []string{layersDir, receiptsDir, imagesDir, workDir} {
		if err := os.MkdirAll(p.path(sub), 0o700); err != nil {
			return Image{}, err
		}
	}
	lock, err := flock.Open(ctx, p.dir, flock.Shared) // Prune takes it exclusively
	if err != nil {
		return Image{}, err
	}
	defer lock.Close()
	defer p.sweep()

	if ref == plan.Scratch {
		return p.fromScratch(ctx)
	}
	switch scheme, rest, _ := strings.Cut(ref, ":"); scheme {
	case "oci":
		return p.fromLayout(ctx, rest)
	case "docker-archive":
		return p.fromArchive(ctx, rest)
	case "dir":
		return p.fromDirectory(ctx, rest)
	}
	return p.fromRegistry(ctx, ref)
}

// A printableError keeps what a registry or an image said from driving a terminal.
type printableError struct{ error }

func (e printableError) Unwrap() error { return e.error }

func (e printableError) Error() string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, fmt.Sprintf("%.2000s", e.error))
}
