package agent

import (
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// The operations that prepare a workspace. They come after Setup and before the command.
const (
	// FindBaseline describes the baseline that came with a snapshot. Its Dir is empty if none did.
	FindBaseline wire.Op[wire.None, Baseline] = "find-baseline"
	// OpenWorkspace gives a directory to the workload's user, and returns its path
	// without links. Until EnterWorkspace, commands run in the root directory.
	OpenWorkspace wire.Op[OpenRequest, string] = "open-workspace"
	// PlaceLayer moves the files of the topmost layer, which is a [workspace.Layer], into the named directory.
	// An earlier agent is never asked, since a VM that is restored gets no new layer.
	PlaceLayer wire.Op[string, wire.None] = "place-layer"
	// SaveBaseline saves the files of Dir, and fills in the rest. After PlaceLayer the request has the
	// SHA256 of the layer's baseline, which is kept unless Dir has other files too.
	SaveBaseline wire.Op[Baseline, Baseline] = "save-baseline"
	// Replay makes the named directory what EvidenceDir describes, and removes that.
	Replay wire.Op[string, wire.None] = "replay"
	// ReplayOnLayer is Replay in place of PlaceLayer. Its EvidenceBaseline has only what differs from the layer's.
	ReplayOnLayer wire.Op[string, wire.None] = "replay-on-layer"
	// EnterWorkspace hides the baseline, makes the named directory that of all commands, and
	// returns its path without links.
	EnterWorkspace wire.Op[string, string] = "enter"
	// Protect makes a file or directory read-only for the workload, or undoes that.
	Protect wire.Op[ProtectRequest, wire.None] = "protect"
)

// The operations that take work out. They write nothing, and still serve after Finish.
const (
	// Diff gives the patch from the baseline to the named directory.
	Diff wire.Download[string, workspace.Report] = "diff"
	// Commits gives the history of the refs that were made or moved in the named directory.
	Commits wire.Download[string, workspace.Report] = "commits"
	// ReadStart gives the history of how the workspace started, as it is stored.
	ReadStart wire.Download[wire.None, wire.None] = "read-start"
	// ReadBaseline gives the baseline as it is stored.
	ReadBaseline wire.Download[wire.None, wire.None] = "read-baseline"
	// Gather gives a tar archive.
	Gather wire.Download[GatherRequest, workspace.Omissions] = "gather"
	// ListTree gives a tar archive of all that is below a directory, in which regular files
	// are empty and whatever is neither that, a directory nor a link is a pipe.
	ListTree wire.Download[string, wire.None] = "list-tree"
)

// What a verifier's sandbox is sent for Replay.
const (
	EvidenceDir      = "/.paddock-evidence"
	EvidenceBaseline = "baseline.tar"
	EvidencePatch    = "workspace.patch"
	// EvidenceFiles is a directory of files to put over the patched workspace.
	EvidenceFiles = "files"
)

// A Baseline describes what a workspace started as.
type Baseline struct {
	Dir, Source, Commit string
	// Size and SHA256 are those of its stored form.
	Size   int64
	SHA256 string
	// StartSHA256 is that of what ReadStart gives. An earlier agent has none.
	StartSHA256 string `json:",omitempty"`
}

// An OpenRequest names a workspace's directory.
type OpenRequest struct {
	Dir string
	// Create makes it if it is missing. Clear removes its repository, and the files
	// that git would not ignore.
	Create, Clear bool
}

// A ProtectRequest names a file or directory.
type ProtectRequest struct {
	Path     string
	ReadOnly bool
	// Discard, in place of ReadOnly, also removes all that the sandbox has at Path and its image has not.
	Discard bool `json:",omitempty"`
}

// A GatherRequest selects files, with relative globs starting at Dir.
type GatherRequest struct {
	Dir string
	// RequireDir makes it an error if Dir has gone, which otherwise counts as empty.
	RequireDir bool `json:"Whole"`
	workspace.Selection
}
