package supervisor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
)

// writeFiles gives the task's user the files that came with the sandbox's config.
func (s *supervisor) writeFiles(ctx context.Context) error {
	for _, name := range slices.Sorted(maps.Keys(s.Files)) {
		place := name
		if !path.IsAbs(name) {
			place = path.Join("/", cmp.Or(s.work.layout.Load().workDir, s.Plan.WorkDir, s.Image.Config.WorkingDir), name)
		}
		if _, err := interact.NewClient(s.agent).Write(ctx, interact.Path{Path: place}, strings.NewReader(s.Files[name])); err != nil {
			return fmt.Errorf("write %s: %w", place, err)
		}
	}
	return nil
}
