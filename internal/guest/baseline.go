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

	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// The baseline is kept in the root filesystem, so that snapshots include it. A mount
// over its directory hides it from the workload.
const (
	baselineDir      = "/.paddock"
	baselineFile     = "baseline.tar"
	baselineInfoFile = "baseline.json"
	// baselineVersion is the format of those two.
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
		if err := errors.Join(store.RemoveAll(baselineInfoFile), store.RemoveAll(baselineFile)); err != nil {
			return err
		}
		file, err := store.OpenFile(baselineFile, os.O_WRONLY|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
		defer file.Close()
		hash := sha256.New()
		buffer := bufio.NewWriterSize(io.MultiWriter(file, hash), 64<<10)
		err = withDir(b.Dir, func(t workspace.Tree) error {
			b.Commit = t.Commit()
			return t.Save(buffer)
		})
		if err != nil {
			return err
		}
		if err := buffer.Flush(); err != nil {
			return err
		}
		b.SHA256 = hex.EncodeToString(hash.Sum(nil))
		b.Size, _ = file.Seek(0, io.SeekCurrent)                    // which cannot fail
		info, _ := json.Marshal(storedBaseline{baselineVersion, b}) // nor can this
		return store.WriteFile(baselineInfoFile, info, 0o600)
	})
	if errors.Is(err, unix.ENOSPC) {
		err = errors.New("the workspace and a copy of it do not fit in the disk limit")
	}
	return b, err
}
