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

// backupVersion is the format of a backupFile.
const backupVersion = 1

// A backupFile is a good policy as it was written, so that the release that restores
// it checks it again.
type backupFile struct {
	Version int           `json:"version"`
	Path    string        `json:"path"`
	Files   []policy.File `json:"files"`
}

// save never leaves an older backup behind: that policy may be a looser one.
func (s *Source) save(files []policy.File) {
	if s.backup == "" {
		return
	}
	_ = os.MkdirAll(filepath.Dir(s.backup), 0o700) // if this fails, so does the write
	if err := atomicfile.WriteJSON(s.backup, backupFile{backupVersion, s.path, files}); err != nil {
		_ = os.Remove(s.backup)
	}
}

// restore returns the backup of this very path, or nil.
func (s *Source) restore() *policy.Policy {
	var last backupFile
	data, err := os.ReadFile(s.backup)
	if err != nil {
		return nil
	}
	if err := versioned.DecodeOptional(data, backupVersion, &last); err != nil || last.Path != s.path {
		return nil
	}
	p, _ := policy.ParseFiles(last.Files...)
	return p
}
