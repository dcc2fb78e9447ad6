package sandbox

import (
	"fmt"
	"path/filepath"
	"slices"
)

// CheckVerifierFiles fails if one is missing, or if the agent would be given it under
// another name. Those that are below a local workspace are left out of that instead.
func (c Config) CheckVerifierFiles() error {
	var given []string
	for _, input := range c.Plan.Inputs {
		given = append(given, c.locate(input.Source))
	}
	for _, v := range c.Plan.Volumes {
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
		if slices.ContainsFunc(given, func(other string) bool { return within(at, other) || within(other, at) }) {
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

// within reports whether name is dir or lies below it.
func within(dir, name string) bool {
	below, err := filepath.Rel(dir, name)
	return err == nil && filepath.IsLocal(below)
}
