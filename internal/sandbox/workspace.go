package sandbox

import (
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
)

// OpenWorkspace opens the plan's local workspace, less what git ignores, what
// .paddockignore names, the verifier's files, the record, and all of .git but history.
func (c Config) OpenWorkspace() (Source, error) { return c.openWorkspace(true) }

func (c Config) openWorkspace(history bool) (Source, error) {
	source, err := c.OpenSource(c.Plan.Workspace.Local)
	if err != nil {
		return source, err
	}
	source.mayBeFile = false
	dir, err := os.Readlink(tartree.Path(source.File))
	if err == nil {
		top := dir
		if c.FilesDir == "" {
			top = workspace.WorkTree(dir)
		}
		source.skip, err = workspace.Exclusions(top, dir, c.Hidden(), history)
	}
	if err != nil {
		_ = source.Close()
	}
	return source, err
}

// Hidden returns the paths that the workload must not find in its workspace: the record,
// the verifier's files, and those that are withheld.
func (c Config) Hidden() []string {
	names := append([]string{c.RecordDir}, c.Withheld...)
	if c.Plan.Verifier != nil {
		for _, file := range c.Plan.Verifier.Files {
			names = append(names, filepath.Join(c.FilesDir, file.Source))
		}
	}
	return names
}
