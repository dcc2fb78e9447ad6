package record

import "time"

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
