package plan

import "cmp"

// WorkspaceDir is where a repository or a local directory is put in a sandbox.
const WorkspaceDir = "/workspace"

// A Workspace is the directory whose changes a task hands back. It names one of three
// sources, and is also a job's workspace block.
type Workspace struct {
	// Git is a repository's URL, and Ref a branch, tag or commit in it.
	Git string `hcl:"git,optional" json:"git,omitempty"`
	Ref string `hcl:"ref,optional" json:"ref,omitempty"`
	// Path is a directory that is in the image already, and stays where it is.
	Path string `hcl:"path,optional" json:"path,omitempty"`
	// Local is a directory of the host to copy. On Nomad it is in the task's directory.
	Local string `hcl:"local,optional" json:"local,omitempty"`
}

// Dir returns the workspace's place in the sandbox.
func (w Workspace) Dir() string { return cmp.Or(w.Path, WorkspaceDir) }

// Source says where the workspace comes from.
func (w Workspace) Source() string {
	if w.Ref != "" {
		return w.Git + "#" + w.Ref
	}
	return cmp.Or(w.Git, w.Path, w.Local)
}

// An Input is a file or directory of the host, and its place in a sandbox. On Nomad
// Source is relative to the task's directory. It is also a job's input block.
type Input struct {
	Source      string `hcl:"source" json:"source"`
	Destination string `hcl:"destination" json:"destination"`
}

// Artifacts says which files leave a sandbox.
type Artifacts struct {
	// Globs are absolute, or relative to the working directory.
	Globs []string `json:"globs"`
	// Limit bounds the sum of their sizes.
	Limit Size `json:"limit"`
}

// FromWorkspace marks the allow entry that lets a sandbox fetch its workspace's repository.
const FromWorkspace = "the workspace"
