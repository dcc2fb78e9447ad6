package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
)

// The places of a workspace's layer in the root filesystem, until its files are renamed into place.
// That copies nothing, and a snapshot saves a renamed directory whole, so its files need no layer.
const (
	layerDir      = "/" + workspace.LayerDir
	layerFilesDir = layerDir + "/" + workspace.LayerFiles
)

// withLayerDir opens the workspace's directory in the topmost layer. The tree is empty if that has
// none, or if a kept disk lies over it, whose changes the upper directory does not show.
func withLayerDir(use func(workspace.Tree) error) error {
	const layersDir = "/layers"
	layers, err := os.ReadDir(layersDir)
	if err != nil {
		return err
	}
	// A kept disk is counted, and its name is no number.
	return withTreeIn(filepath.Join(layersDir, strconv.Itoa(len(layers)-1)), layerDir, use)
}

func withLayer(dir workspace.Tree, use func(*workspace.Layer) error) error {
	layer, err := workspace.OpenLayer(dir)
	if err != nil {
		return fmt.Errorf("open the workspace's layer: %w", err)
	}
	defer layer.Close()
	return use(layer)
}

// withLayeredBaseline calls use with the layer whose baseline is the sandbox's, or else with nil.
// A snapshot's layer may have anything under that name, and is not read.
func withLayeredBaseline(use func(*workspace.Layer) error) error {
	return withTree(baselineDir, func(store workspace.Tree) error {
		return withLayerDir(func(dir workspace.Tree) error {
			if !store.Shows(baselineFile, dir, workspace.LayerBaseline) {
				return use(nil)
			}
			return withLayer(dir, use)
		})
	})
}

// withUpper is withTree that also opens the directory's part of the overlay's upper one.
func withUpper(dir string, use func(t, upper workspace.Tree) error) error {
	return withTree(dir, func(t workspace.Tree) error {
		return withTreeIn(agent.UpperDir, dir, func(upper workspace.Tree) error { return use(t, upper) })
	})
}

// placeLayer serves agent.PlaceLayer.
func (w *workload) placeLayer(dir string) error {
	if err := w.placeFiles(dir); err != nil {
		return err
	}
	return w.inWorkloadRoot(func() error {
		if err := errors.Join(os.Remove(filepath.Join(layerDir, workspace.LayerIndex)), os.RemoveAll(baselineDir)); err != nil {
			return err
		}
		return os.Rename(layerDir, baselineDir)
	})
}

// placeFiles moves the layer's files into a directory.
func (w *workload) placeFiles(dir string) error {
	err := withDir(layerFilesDir, func(t workspace.Tree) error {
		info, err := t.Lstat(".")
		if err != nil {
			return err
		}
		// The host has read the image's accounts less thoroughly than we have, and may have been wrong.
		if owner := info.Sys().(*syscall.Stat_t); int(owner.Uid) == w.user.UID && int(owner.Gid) == w.user.GID {
			return nil
		}
		chown := func(name string, _ fs.DirEntry) (bool, error) { return true, t.Lchown(name, w.user.UID, w.user.GID) }
		_, err = chown(".", nil)
		return errors.Join(err, t.Walk(chown))
	})
	if err != nil {
		return fmt.Errorf("give the files to the task's user: %w", err)
	}
	return w.inWorkloadRoot(func() error { return w.moveOver(layerFilesDir, dir) })
}

// moveOver renames a file or directory. As when an archive is unpacked, a directory joins one
// that is there, and anything else is replaced.
func (w *workload) moveOver(from, to string) error {
	source, err := os.Lstat(from)
	if err != nil {
		return err
	}
	if target, err := os.Lstat(to); err == nil && (!source.IsDir() || !target.IsDir()) {
		if err := os.RemoveAll(to); err != nil {
			return err
		}
	}
	err = unix.Rename(from, to) // unlike os.Rename, it replaces an empty directory
	if err == nil {
		return nil
	} else if !errors.Is(err, unix.ENOTEMPTY) {
		return &os.LinkError{Op: "rename", Old: from, New: to, Err: err}
	}
	entries, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := w.moveOver(filepath.Join(from, entry.Name()), filepath.Join(to, entry.Name())); err != nil {
			return err
		}
	}
	return errors.Join(
		os.Chown(to, w.user.UID, w.user.GID), os.Chmod(to, source.Mode().Perm()), os.Chtimes(to, time.Time{}, source.ModTime()), os.Remove(from),
	)
}

// replayOnLayer serves agent.ReplayOnLayer.
func (w *workload) replayOnLayer(dir string) error {
	if err := withDir(layerFilesDir, workspace.Tree.RemoveRepositories); err != nil {
		return err
	}
	if err := w.placeFiles(dir); err != nil {
		return err
	}
	err := withLayerDir(func(stored workspace.Tree) error {
		return withLayer(stored, func(layer *workspace.Layer) error {
			return withUpper(dir, func(t, upper workspace.Tree) error { return w.applyEvidence(layer, t, upper) })
		})
	})
	return errors.Join(err, os.RemoveAll(agent.RootDir+agent.EvidenceDir), os.RemoveAll(agent.RootDir+layerDir))
}

func (w *workload) applyEvidence(layer *workspace.Layer, t, upper workspace.Tree) error {
	err := withBaseline(agent.EvidenceDir, func(_ workspace.Tree, changes workspace.Baseline) error { return layer.Revert(t, upper, changes) })
	if err != nil {
		return err
	}
	if err := withTree(filepath.Join(agent.EvidenceDir, agent.EvidenceFiles), t.Overlay); err != nil {
		return err
	}
	return w.chownTree(t, layer.Untouched(t, upper))
}
