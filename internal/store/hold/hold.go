// Package hold is a node's store of the quarantines and revocations that are in force. They outlast
// sandboxes, Nomad and the host's boot. A store's directory holds:
//
//	ID.json            a hold
//	released/ID.json   the order that released it, which also keeps it from being made again
package hold

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// version is the format of both kinds of file.
const version = 1

type storedHold struct {
	Version int `json:"version"`
	control.Hold
}

// A Store keeps holds. Any number of goroutines and processes may share its directory.
type Store struct{ dir string }

// NewStore returns the store in dir, which is made when it is first needed.
func NewStore(dir string) Store { return Store{dir} }

func (s Store) path(id string) string         { return filepath.Join(s.dir, id+".json") }
func (s Store) releasedPath(id string) string { return filepath.Join(s.dir, "released", id+".json") }

// Add stores a hold so that it would survive a power cut. It leaves alone one that the store has.
func (s Store) Add(h control.Hold) error {
	if err := h.Check(); err != nil {
		return err
	}
	if _, err := os.Stat(s.releasedPath(h.Hold)); err == nil {
		return wire.Denied.Errorf("the hold %s has been released, and cannot be made again", h.Hold)
	}
	if _, err := os.Stat(s.path(h.Hold)); err == nil {
		return nil
	}
	return write(s.path(h.Hold), h)
}

func write(path string, h control.Hold) error {
	dir := filepath.Dir(path)
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		err = atomicfile.WriteJSON(path, storedHold{version, h})
	}
	if err == nil {
		err = atomicfile.Sync(path, dir, filepath.Dir(dir))
	}
	if err != nil {
		return fmt.Errorf("store the %s: %w", h.Kind, err)
	}
	return nil
}

// Release removes the hold that an order names, if the store has it.
func (s Store) Release(order control.CheckedOrder) error {
	if err := order.Check(); err != nil {
		return err
	}
	if err := write(s.releasedPath(order.Hold), control.Hold{CheckedOrder: order, At: time.Now().UTC()}); err != nil {
		return err
	}
	return os.RemoveAll(s.path(order.Hold))
}

// List returns the holds of a namespace or, if that is empty, of all, oldest first. If some cannot
// be read, it returns the others with the error.
func (s Store) List(namespace string) (holds []control.Hold, err error) {
	entries, err := os.ReadDir(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if entry.IsDir() || strings.HasPrefix(entry.Name(), ".") { // the latter is a draft
			continue
		}
		var stored storedHold
		path := filepath.Join(s.dir, entry.Name())
		data, readErr := os.ReadFile(path)
		if readErr == nil {
			readErr = versioned.Decode(data, version, &stored)
		}
		switch {
		case errors.Is(readErr, fs.ErrNotExist): // it has just been released
		case readErr != nil:
			err = errors.Join(err, fmt.Errorf("read the hold %s: %w", path, readErr))
		case namespace == "" || stored.Namespace == namespace:
			holds = append(holds, stored.Hold)
		}
	}
	slices.SortFunc(holds, func(a, b control.Hold) int { return a.At.Compare(b.At) })
	return holds, err
}

// Covering returns the holds that apply to a sandbox.
func (s Store) Covering(subject control.Subject) ([]control.Hold, error) {
	holds, err := s.List("")
	return slices.DeleteFunc(holds, func(h control.Hold) bool { return !h.Covers(subject) }), err
}

// CheckNoQuarantine fails with [wire.Denied] if a quarantine matches. It also fails if one cannot be read.
func (s Store) CheckNoQuarantine(match func(control.Hold) bool) error {
	holds, err := s.List("")
	for _, h := range holds {
		if h.Kind == control.OrderQuarantine && match(h) {
			return h.Refusal()
		}
	}
	return err
}

// CheckEvidence fails if a quarantine keeps a kept disk, given by its name, or a record, given by its directory.
func (s Store) CheckEvidence(name string) error {
	return s.CheckNoQuarantine(func(h control.Hold) bool { return name != "" && (h.Disk == name || h.RecordDir == name) })
}
