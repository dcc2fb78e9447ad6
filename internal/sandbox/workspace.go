package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
)

// OpenWorkspace opens the plan's local workspace, less what git ignores, what .paddockignore
// names, the verifier's files and records. Of a repository it has what HEAD and the index reach.
func (c Config) OpenWorkspace() (Source, error) {
	source, err := c.OpenSource(c.Plan.Workspace.Local)
	if err != nil {
		return source, err
	}
	source.mayBeFile = false
	dir, err := os.Readlink(tartree.Path(source.File))
	if err == nil {
		source.workspace, err = workspace.OpenCopy(dir, workspace.CopyOptions{Within: c.FilesDir, Hidden: c.ExcludedPaths(), Ignore: []byte(c.UserIgnore)})
	}
	if err != nil {
		_ = source.Close()
	}
	return source, err
}

// Warning says what a workspace's copy lacks that its user may expect, or is empty.
func (s Source) Warning() string {
	if s.workspace == nil {
		return ""
	}
	return s.workspace.Warning()
}

// HasAtLeast reports whether a workspace has that many files, or files of that size in all.
func (s Source) HasAtLeast(files int, size int64) bool { return s.workspace.HasAtLeast(files, size) }

// WorkspacePath returns the real path of the plan's local workspace.
func (c Config) WorkspacePath() string { return c.locate(c.Plan.Workspace.Local) }

// HasCheckedOut reports whether the plan's local workspace is at a commit.
func (c Config) HasCheckedOut(commit string) bool {
	source, err := c.OpenWorkspace()
	if err != nil {
		return false
	}
	defer source.Close()
	return slices.Contains(source.workspace.Commits(), commit)
}

// ReadUserIgnore fills in UserIgnore, if the plan has a local workspace that is the invoking user's.
func (c *Config) ReadUserIgnore(ctx context.Context) error {
	w := c.Plan.Workspace
	if w == nil || w.Local == "" || c.FilesDir != "" {
		return nil
	}
	patterns, err := workspace.UserIgnore(ctx, cmp.Or(realPath(w.Local), "/"))
	c.UserIgnore = string(patterns)
	return err
}

// ExcludedPaths returns the paths that the workload must not find in its workspace: the record,
// the verifier's files, and ExtraExcludedPaths.
func (c Config) ExcludedPaths() []string {
	names := append([]string{c.RecordDir}, c.ExtraExcludedPaths...)
	if c.Plan.Verifier != nil {
		for _, file := range c.Plan.Verifier.Files {
			names = append(names, filepath.Join(c.FilesDir, file.Source))
		}
	}
	return names
}

// CheckVerifierFiles fails if one is missing, or if the agent would be given it under
// another name. Those that are below a local workspace are left out of that instead.
func (c Config) CheckVerifierFiles() error {
	var given []string
	for _, input := range c.Plan.Inputs {
		given = append(given, c.locate(input.Source))
	}
	for _, v := range c.Plan.HostVolumes {
		given = append(given, realPath(v.HostPath))
	}
	for _, file := range c.Plan.Verifier.Files {
		source, err := c.OpenSource(file.Source)
		if err != nil {
			return err
		}
		_ = source.Close()
		at := c.locate(file.Source)
		if w := c.Plan.Workspace; w != nil && w.Local != "" && within(at, c.locate(w.Local)) {
			return fmt.Errorf("%s has the whole workspace, so the agent would see it: name the files to withhold", file.Source)
		}
		if slices.ContainsFunc(given, func(other string) bool { return Overlap(at, other) }) {
			return fmt.Errorf("%s overlaps an input or a volume, where the agent would see it", file.Source)
		}
	}
	return nil
}

// locate returns the real path of a source, or nothing if it is missing.
func (c Config) locate(source string) string { return realPath(filepath.Join(c.FilesDir, source)) }

func realPath(name string) string {
	name, _ = filepath.Abs(name)
	name, _ = filepath.EvalSymlinks(name)
	return name
}

// Overlap reports whether two paths are the same, or one lies below the other.
func Overlap(a, b string) bool { return within(a, b) || within(b, a) }

// within reports whether name is dir or lies below it.
func within(dir, name string) bool {
	below, err := filepath.Rel(dir, name)
	return err == nil && filepath.IsLocal(below)
}
