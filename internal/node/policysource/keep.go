package policysource

import (
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy"
)

// NewDurable is like [New], but also keeps the last good policy in the file
// backup, for a process that starts during a broken edit. Whoever can write that
// file can set the policy.
func NewDurable(path, backup string) *Source { return &Source{path: path, backup: backup} }

// backupVersion is the format of a snapshot.
const backupVersion = 1

// A snapshot is a good policy as it was written, so that the release that restores
// it checks it again.
type snapshot struct {
	Version int           `json:"version"`
	Path    string        `json:"path"`
	Files   []policy.File `json:"files"`
}

// save never leaves an older backup behind: that policy may be a looser one.
func (s *Source) save(files []policy.File) {
	if s.backup == "" {
		return
	}
	if os.MkdirAll(filepath.Dir(s.backup), 0o700) != nil || atomicfile.WriteJSON(s.backup, snapshot{backupVersion, s.path, files}) != nil {
		_ = os.Remove(s.backup)
	}
}

// restore returns the backup of this very path, or nil.
func (s *Source) restore() *policy.Policy {
	var last snapshot
	data, err := os.ReadFile(s.backup)
	if err != nil || versioned.DecodeOptional(data, backupVersion, &last) != nil || last.Path != s.path {
		return nil
	}
	p, _ := policy.ParseFiles(last.Files...)
	return p
}
