package policy

import "strings"

// ParseWorkspace reads the short form of a workspace: image:PATH, URL[#REF] or a directory.
func ParseWorkspace(text string) *WorkspaceSpec {
	if path, ok := strings.CutPrefix(text, "image:"); ok {
		return &WorkspaceSpec{Path: path}
	}
	if strings.Contains(text, "://") {
		url, ref, _ := strings.Cut(text, "#")
		return &WorkspaceSpec{Git: url, Ref: ref}
	}
	return &WorkspaceSpec{Local: text}
}
