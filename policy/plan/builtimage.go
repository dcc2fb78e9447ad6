package plan

import (
	"fmt"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

const (
	// BuiltScheme begins a reference that can mean only a built image.
	BuiltScheme = "built:"
	// ImagePrefix begins the name of the snapshot that holds a built image.
	ImagePrefix = "image."
	// StepPrefix begins the name of the snapshot that caches a step of a build.
	StepPrefix = "step:"
	// Scratch is the image with no files, which no registry is asked for.
	Scratch = "docker.io/library/scratch:latest"
	// KeepFiles is the one argument that [IdleCommand] takes. The sandbox then adds no
	// certificate authority to its image's files, so that they can be copied as they are.
	KeepFiles = "--keep-files"
)

// RepositorySegment is the syntax of each part of an image's name, in the OCI distribution specification.
const RepositorySegment = `[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*`

var builtSyntax = lazy.Regexp(`^(` + RepositorySegment + `(?:/` + RepositorySegment + `)*)(?::(\w[\w.-]*))?$`)

// These stand for the slashes and the colon of a reference in a snapshot's name. No repository has either.
const slashMark, tagMark = "..", "..."

// ImageSnapshot returns the name of the snapshot that holds the built image [built:]NAME[:TAG].
func ImageSnapshot(ref string) (string, error) {
	if m := builtSyntax().FindStringSubmatch(strings.TrimPrefix(strings.TrimSpace(ref), BuiltScheme)); m != nil {
		name := ImagePrefix + strings.ReplaceAll(m[1], "/", slashMark)
		if m[2] != "" && m[2] != "latest" {
			name += tagMark + m[2]
		}
		if CheckName(name) == nil {
			return name, nil
		}
	}
	return "", fmt.Errorf("%s cannot name a built image: write NAME[:TAG], with NAME in lower case, in up to about 110 characters", message.Quote(ref))
}

// BuiltImage undoes [ImageSnapshot]. The reference has its scheme.
func BuiltImage(snapshot string) string {
	name, tag, tagged := strings.Cut(strings.TrimPrefix(snapshot, ImagePrefix), tagMark)
	ref := BuiltScheme + strings.ReplaceAll(name, slashMark, "/")
	if tagged {
		ref += ":" + tag
	}
	return ref
}

// IsBuilt reports whether a reference has [BuiltScheme].
func IsBuilt(ref string) bool { return strings.HasPrefix(strings.TrimSpace(ref), BuiltScheme) }

// IsBuildResult reports whether a snapshot's name is that of a built image or a step.
func IsBuildResult(snapshot string) bool {
	return strings.HasPrefix(snapshot, ImagePrefix) || strings.HasPrefix(snapshot, StepPrefix)
}

// KeepsFiles reports whether the command is [IdleCommand] with [KeepFiles].
func (p Plan) KeepsFiles() bool {
	return len(p.Command) == 2 && p.Command[0] == IdleCommand && p.Command[1] == KeepFiles
}
