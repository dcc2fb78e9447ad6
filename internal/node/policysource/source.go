// Package policysource follows a policy's files while a process runs, and keeps
// the last good policy for a short while after a broken edit.
package policysource

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy"
)

// Grace is how long the last good policy still starts sandboxes after a broken edit. That
// covers a deployment that replaces the files, and not a typo in an edit that tightens them.
const Grace = 30 * time.Second

const (
	// quiet is how long files must have been left alone before they are read. Half
	// of an edit can be a valid policy, and a looser one than the whole.
	quiet = 250 * time.Millisecond
	// maxWaits is how many times a caller waits for an edit to end.
	maxWaits = 8
)

// A Source gives the policy that is in force. It is safe for concurrent use.
type Source struct {
	path, backup string

	mu    sync.Mutex
	seen  []stamp // of the files that gave good, or err
	good  *policy.Policy
	files []policy.File // that gave good
	err   error
	// brokenSince is when the files were first found unusable, or zero while they are good.
	brokenSince time.Time
}

// New follows the file or directory at path. The empty path gives the rules that
// apply without a policy. Nothing is read before the first call of Current.
func New(path string) *Source { return &Source{path: path} }

// Current returns the policy by which to start sandboxes, and why the files as they are now
// cannot be used, if they cannot. The policy is nil if none has been good for the last [Grace].
// The error quotes the files, so it is for operators and not for job authors.
//
// While the files are unchanged a call costs a stat of each. Just after a change
// it waits, for two seconds at most, until they have stopped changing.
func (s *Source) Current() (*policy.Policy, error) {
	rules, expired, err := s.latest()
	if expired {
		return nil, err
	}
	return rules, err
}

// LastGood returns the policy for sandboxes that are running, however long ago it was good.
// It is nil if none ever was.
func (s *Source) LastGood() *policy.Policy {
	rules, _, _ := s.latest() // Current gives the error
	return rules
}

func (s *Source) latest() (rules *policy.Policy, expired bool, err error) {
	if s.path == "" {
		rules, err = policy.Load("")
		return rules, false, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.good == nil {
		s.restore()
	}
	err = s.refresh()
	if err == nil {
		return s.good, false, nil
	}
	if s.brokenSince.IsZero() {
		s.brokenSince = time.Now()
		s.save()
	}
	// A clock that was set back must not lengthen the grace.
	return s.good, time.Since(s.brokenSince).Abs() >= Grace, err
}

func (s *Source) refresh() error {
	for range maxWaits {
		before := stamps(s.path)
		if slices.Equal(before, s.seen) {
			return s.err
		}
		time.Sleep(untilQuiet(before))
		files, err := policy.Read(s.path)
		if !slices.Equal(before, stamps(s.path)) {
			continue
		}
		if err != nil { // perhaps for want of descriptors, so the next call tries again
			s.seen = nil
			return err
		}
		s.seen, s.err = before, s.load(files)
		return s.err
	}
	s.seen = nil
	return fmt.Errorf("read policy: %s keeps changing", s.path)
}

func (s *Source) load(files []policy.File) error {
	if err := s.checkNoneEmptied(files); err != nil {
		return err
	}
	p, err := policy.ParseFiles(files...)
	if err != nil {
		return err
	}
	s.good, s.files, s.brokenSince = p, files, time.Time{}
	s.save()
	return nil
}

// checkNoneEmptied refuses a file that has lost all of its text. That parses, but it is what a
// save looks like until its first write, however long the writer takes.
func (s *Source) checkNoneEmptied(files []policy.File) error {
	for _, f := range files {
		hadText := func(last policy.File) bool { return last.Name == f.Name && len(last.Text) > 0 }
		if len(f.Text) == 0 && slices.ContainsFunc(s.files, hadText) {
			return fmt.Errorf("read policy: %s has been emptied, as by a save in progress: if that is meant, remove it or leave a comment in it", f.Name)
		}
	}
	return nil
}

// A stamp changes whenever its file does. Unlike the time of modification, that
// of the last change cannot be set back.
type stamp struct {
	path    string
	inode   uint64
	size    int64
	changed unix.Timespec
}

// stamps describes path and the policy's files in it. What cannot be seen has an
// empty stamp, and is left for reading to report.
func stamps(path string) []stamp {
	paths, _ := policy.Paths(path)
	var all []stamp
	for _, path := range append(paths, path) {
		var st unix.Stat_t
		_ = unix.Stat(path, &st)
		all = append(all, stamp{path, st.Ino, st.Size, st.Ctim})
	}
	return all
}

// untilQuiet is bounded, since a file server's clock may be ahead of ours.
func untilQuiet(stamps []stamp) (wait time.Duration) {
	for _, s := range stamps {
		wait = max(wait, quiet-time.Since(time.Unix(s.changed.Unix())))
	}
	return min(wait, quiet)
}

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
	// BrokenSince keeps a restart from starting the grace again.
	BrokenSince time.Time `json:"broken_since,omitzero"`
}

// save never leaves an older backup behind: that policy may be a looser one.
func (s *Source) save() {
	if s.backup == "" || s.good == nil {
		return
	}
	_ = os.MkdirAll(filepath.Dir(s.backup), 0o700) // if this fails, so does the write
	if err := atomicfile.WriteJSON(s.backup, backupFile{backupVersion, s.path, s.files, s.brokenSince}); err != nil {
		_ = os.Remove(s.backup)
	}
}

// restore loads the backup, if that is of this very path.
func (s *Source) restore() {
	var last backupFile
	data, err := os.ReadFile(s.backup)
	if err != nil {
		return
	}
	if err := versioned.DecodeOptional(data, backupVersion, &last); err != nil || last.Path != s.path {
		return
	}
	if p, err := policy.ParseFiles(last.Files...); err == nil {
		s.good, s.files, s.brokenSince = p, last.Files, last.BrokenSince
	}
}
