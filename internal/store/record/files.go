package record

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"slices"
	"time"
)

// What a record may have besides its log, seal and result. The result names each.
const (
	PatchFile    = "workspace.patch"
	ArtifactsDir = "artifacts"
	// VerifierDir is the record of the verifier's own sandbox.
	VerifierDir = "verifier"
	// VerifierOutput is what the verifier printed.
	VerifierOutput = "verifier.log"
)

// A File is one that came out of a sandbox.
type File struct {
	// Path is below the record's directory.
	Path   string `json:"path"`
	Size   int64  `json:"size"`
	SHA256 string `json:"sha256"`
}

// Changes says what became of a workspace.
type Changes struct {
	// Dir is the workspace's place in the sandbox.
	Dir string `json:"dir"`
	// Commit is the one that the workspace started from, if it had any.
	Commit string `json:"commit,omitempty"`
	// Patch is nil if none could be made, and Error then says why. It is an empty file
	// if nothing changed.
	Patch *File  `json:"patch,omitempty"`
	Error string `json:"error,omitempty"`

	// Changed counts the files in the patch, and Flagged those that have a Flag.
	Changed int `json:"changed"`
	Flagged int `json:"flagged"`
	// Files lists up to MaxListed of them, the flagged ones first.
	Files []Change `json:"files,omitempty"`
}

// MaxListed bounds a result's lists of changes and of artifacts.
const MaxListed = 1000

// A Change is one file of a patch.
type Change struct {
	Path string `json:"path"`
	// Status is "added", "modified" or "deleted".
	Status string `json:"status"`
	// Flag says how the file may come to run on somebody's machine.
	Flag string `json:"flag,omitempty"`
}

// A Verdict is what a verifier made of a task.
type Verdict struct {
	Status VerdictStatus `json:"status"`
	// ExitCode is the verifier's own, as in a [Result].
	ExitCode int `json:"exit_code"`
	// Score is the number that the verifier wrote to $PADDOCK_SCORE, if it did.
	Score    *float64      `json:"score,omitempty"`
	Message  string        `json:"message,omitempty"`
	Duration time.Duration `json:"duration_ns"`
	// Files are the verifier's output and record. A running sandbox's verdict has none.
	Files []File `json:"files,omitempty"`
}

// A VerdictStatus says how a verifier ended.
type VerdictStatus string

// The statuses.
const (
	Passed     VerdictStatus = "passed"  // it exited with zero
	Failed     VerdictStatus = "failed"  // it exited otherwise, or ran into a limit
	Unverified VerdictStatus = "error"   // it could not run, so nothing is known of the changes
	Skipped    VerdictStatus = "skipped" // the task was stopped
)

// Files lists what the result vouches for, besides the log.
func (r Result) Files() (files []File) {
	if r.Workspace != nil && r.Workspace.Patch != nil {
		files = append(files, *r.Workspace.Patch)
	}
	files = append(files, r.Artifacts...)
	if r.Verifier != nil {
		files = append(files, r.Verifier.Files...)
	}
	return files
}

// Add counts a change, and lists it if there is room.
func (c *Changes) Add(change Change) {
	const maxPath = 256 // so that the list fits in a frame
	if len(change.Path) > maxPath {
		change.Path = change.Path[:maxPath] + "..."
	}
	place := len(c.Files)
	if c.Changed++; change.Flag != "" {
		place = min(place, c.Flagged)
		c.Flagged++
	}
	c.Files = slices.Insert(c.Files, place, change)
	c.Files = c.Files[:min(len(c.Files), MaxListed)]
}

// A Digest describes what is written to it.
type Digest struct {
	file File
	hash hash.Hash
}

// NewDigest starts on the file with that path in a record.
func NewDigest(path string) *Digest { return &Digest{File{Path: path}, sha256.New()} }

func (d *Digest) Write(p []byte) (int, error) {
	d.file.Size += int64(len(p))
	return d.hash.Write(p)
}

// File returns the description so far.
func (d *Digest) File() File {
	d.file.SHA256 = hex.EncodeToString(d.hash.Sum(nil))
	return d.file
}

// Copy writes the file's content to w, and then fails with a [Flaw] if that was not as described.
func (f File) Copy(w io.Writer, from Files) error {
	if !fs.ValidPath(f.Path) {
		return flawf("%q is not a file in the record", f.Path)
	}
	content, err := from.Open(f.Path, 0)
	if isMissing(err) {
		return flawf("%s is missing from the record", f.Path)
	} else if err != nil {
		return err
	}
	defer content.Close()
	digest := NewDigest(f.Path)
	if _, err := io.Copy(io.MultiWriter(w, digest), io.LimitReader(content, f.Size+1)); err != nil {
		return err
	}
	if digest.File() != f {
		return flawf("%s is not the file that was sealed", f.Path)
	}
	return nil
}

// PartsOf is [Parts] for a record on this machine, with the files that its result names.
func PartsOf(dir string) []string {
	result, _ := ReadResult(dir) // without one there are no such files
	var names []string
	for _, f := range result.Files() {
		names = append(names, f.Path)
	}
	return append(names, Parts()...)
}

func (v Verdict) String() string {
	text := string(v.Status)
	if v.Status == Failed {
		text += fmt.Sprintf(" with status %d", v.ExitCode)
	}
	if v.Score != nil {
		text += fmt.Sprintf(", score %g", *v.Score)
	}
	if v.Message != "" {
		text += ": " + v.Message
	}
	return text
}
