package interact

import (
	"context"
	"io"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// The operations of a build's step. Their archives keep owners, every bit of a mode and
// extended attributes, so they are only for a task that runs as root.
const (
	// BeginStep notes what Paddock has written in the sandbox, so that the step's result can leave it out.
	BeginStep wire.Op[Step, wire.None] = "build.begin"
	// Export takes an absolute path, which may have wildcards. It is followed by a tar archive of
	// each match with all below it, named from the root. A match that is a link is followed.
	Export wire.Op[string, wire.None] = "build.export"
	// Import is followed by a tar archive in Stdin frames, and ends with a FileInfo.
	Import wire.Op[Destination, wire.None] = "build.import"
)

// LoneFile is the PAX record that marks a file which was a source by itself, and not part of a directory.
const LoneFile = "PADDOCK.lone"

// A Step describes a step that is about to run.
type Step struct {
	// Scratch are files and directories that exist, and whose changes the step's result leaves out.
	Scratch []string `json:"scratch,omitempty"`
}

// A Destination says where an archive goes. Its entries replace what is there, but for
// directories, which merge. Missing directories are made, and given to the owner.
type Destination struct {
	// Path starts at the home of the user HomeOf, if that is set. A [LoneFile] takes its place, unless it is a directory or ends in a slash.
	Path   string `json:"path"`
	HomeOf string `json:"home_of,omitempty"`
	// Owner is USER[:GROUP], by name or number. Without one, entries keep their own.
	Owner string `json:"owner,omitempty"`
}

// BeginStep makes the sandbox one that runs a step of a build.
func (c Client) BeginStep(ctx context.Context, step Step) error {
	_, err := call(ctx, c, BeginStep, step)
	return err
}

// Export returns an exact archive of the files that match a pattern. It is empty if none does.
func (c Client) Export(ctx context.Context, pattern string) (io.ReadCloser, error) {
	_, s, err := open(ctx, c, Export, pattern)
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Import extracts an archive exactly.
func (c Client) Import(ctx context.Context, to Destination, archive io.Reader) error {
	_, err := upload(ctx, c, Import, to, archive)
	return err
}
