package policy

import (
	"fmt"
	"path/filepath"
	"strings"
)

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

// AbsoluteImage resolves the path in a local image's reference. It returns any other
// reference as it is.
func AbsoluteImage(ref string) (string, error) {
	for _, scheme := range []string{"oci:", "docker-archive:", "dir:"} {
		path, ok := strings.CutPrefix(ref, scheme)
		if !ok || path == "" {
			continue
		}
		path, err := filepath.Abs(path)
		if err != nil {
			return "", fmt.Errorf("resolve %s: %w", ref, err)
		}
		// The store follows no link to a directory, but these are the caller's own.
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			path = resolved
		}
		return scheme + path, nil
	}
	return ref, nil
}
