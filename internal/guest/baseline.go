package guest

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// The baseline is kept in the root filesystem, so that snapshots include it. A mount
// over its directory hides it from the workload.
const (
	baselineDir      = "/.paddock"
	baselineFile     = workspace.LayerBaseline
	baselineInfoFile = "baseline.json"
	// A baseline of an earlier release lacks these two.
	startFile  = "start"
	originFile = "origin.json"
	// baselineVersion is the format of them all.
	baselineVersion = 1
)

type storedBaseline struct {
	Version int
	agent.Baseline
}

func withBaselineFile(dir string, use func(workspace.Tree, *os.File) error) error {
	return withDir(dir, func(store workspace.Tree) error {
		stored, err := store.OpenFile(baselineFile, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		defer stored.Close()
		return use(store, stored)
	})
}

func withBaseline(dir string, use func(workspace.Tree, workspace.Baseline) error) error {
	return withBaselineFile(dir, func(store workspace.Tree, stored *os.File) error {
		baseline, err := workspace.Load(stored)
		if err != nil {
			return fmt.Errorf("read the baseline: %w", err)
		}
		return use(store, baseline)
	})
}

func findBaseline(context.Context, wire.None) (agent.Baseline, error) {
	var stored storedBaseline
	err := withTree(baselineDir, func(store workspace.Tree) error {
		info := store.ReadSmall(baselineInfoFile)
		if len(info) == 0 {
			return nil
		}
		if err := json.Unmarshal(info, &stored); err != nil || stored.Version != baselineVersion {
			return fmt.Errorf("%s in the image or snapshot is not a baseline of format %d", baselineDir, baselineVersion)
		}
		return nil
	})
	return stored.Baseline, err
}

func saveBaseline(_ context.Context, b agent.Baseline) (agent.Baseline, error) {
	err := withDir("/", func(root workspace.Tree) error { return root.MakeDirs(baselineDir[1:]) })
	if err != nil {
		return b, err
	}
	err = withDir(baselineDir, func(store workspace.Tree) error {
		if err := store.RemoveAll(baselineInfoFile); err != nil {
			return err
		}
		return withDir(b.Dir, func(t workspace.Tree) error {
			origin, err := saveStart(store, t, &b)
			if err != nil {
				return err
			}
			if _, _, err := saveFile(store, originFile, func(w io.Writer) error { return json.NewEncoder(w).Encode(origin) }); err != nil {
				return err
			}
			b.Commit = origin.Commit
			info, _ := json.Marshal(storedBaseline{baselineVersion, b}) // which cannot fail
			return store.WriteFile(baselineInfoFile, info, 0o600)
		})
	})
	if errors.Is(err, unix.ENOSPC) {
		err = errors.New("the workspace and a copy of it do not fit in the disk limit")
	}
	return b, err
}

// saveStart saves a tree's files and how its repositories start, and describes both in b.
func saveStart(store, t workspace.Tree, b *agent.Baseline) (origin workspace.Origin, err error) {
	save := func(begin func(io.Writer) (workspace.Origin, error)) (err error) {
		_, b.StartSHA256, err = saveFile(store, startFile, func(w io.Writer) (err error) {
			origin, err = begin(w)
			return err
		})
		return err
	}
	err = withLayeredBaseline(func(layer *workspace.Layer) (err error) {
		if b.SHA256 == "" || layer == nil {
			return workspace.ErrOtherFiles
		}
		b.Size, err = layer.BaselineSize()
		if err != nil {
			return err
		}
		return save(func(w io.Writer) (workspace.Origin, error) { return layer.Begin(w, t) })
	})
	if !errors.Is(err, workspace.ErrOtherFiles) {
		return origin, err
	}
	b.Size, b.SHA256, err = saveFile(store, baselineFile, t.Save)
	if err == nil {
		err = save(t.Begin)
	}
	return origin, err
}

// saveFile makes a file, and returns its size and SHA-256.
func saveFile(store workspace.Tree, name string, fill func(io.Writer) error) (size int64, sum string, err error) {
	if err := store.RemoveAll(name); err != nil {
		return 0, "", err
	}
	file, err := store.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return 0, "", err
	}
	defer file.Close()
	hash := sha256.New()
	buffer := bufio.NewWriterSize(io.MultiWriter(file, hash), 64<<10)
	if err := fill(buffer); err != nil {
		return 0, "", err
	}
	err = buffer.Flush()
	size, _ = file.Seek(0, io.SeekCurrent) // which cannot fail
	return size, hex.EncodeToString(hash.Sum(nil)), err
}

// loadOrigin returns how the workspace started. Of an earlier release's baseline only the commit is known.
func loadOrigin(ctx context.Context) (origin workspace.Origin, err error) {
	err = withTree(baselineDir, func(store workspace.Tree) error {
		return store.Use(originFile, func(v patch.Version) error {
			if v.Mode != patch.Absent {
				return json.NewDecoder(v.Reader()).Decode(&origin)
			}
			baseline, err := findBaseline(ctx, wire.None{})
			origin.Repositories = map[string]workspace.RepositoryOrigin{"": {Head: baseline.Commit}}
			return err
		})
	})
	return origin, err
}

func readStart(_ context.Context, _ wire.None, w *bufio.Writer) (wire.None, error) {
	return wire.None{}, withDir(baselineDir, func(store workspace.Tree) error {
		return store.Use(startFile, func(v patch.Version) error { return wire.CopyTo(w)(v.Reader()) })
	})
}
