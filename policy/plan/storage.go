package plan

import (
	"fmt"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
)

// Storage is what a sandbox takes from its node's stores, and may leave in them.
type Storage struct {
	// Namespace owns the snapshots and volumes. No other can name them.
	Namespace string `json:"namespace"`
	// Snapshot is the one to start from. With DiskOnly its processes are left out.
	Snapshot string `json:"snapshot,omitempty"`
	DiskOnly bool   `json:"disk_only,omitempty"`
	// Setup is a command whose result the node keeps, and starts the sandbox from.
	Setup   []string      `json:"setup,omitempty"`
	Volumes []NamedVolume `json:"volumes,omitempty"`
	Quota   Quota         `json:"quota"`
}

// A Quota bounds what one namespace keeps on one node.
type Quota struct {
	Snapshots     int  `json:"snapshots"`
	SnapshotSpace Size `json:"snapshot_space"`
	VolumeSpace   Size `json:"volume_space"`
}

// A NamedVolume is a disk that outlives its sandbox.
type NamedVolume struct {
	Name string `json:"name"`
	Path string `json:"path"`
	// Size is zero for that of the volume as it is, or DefaultVolumeSize for a new one.
	Size Size `json:"size,omitempty"`
}

const (
	// DefaultVolumeSize is the size of a new volume for which none was given.
	DefaultVolumeSize = GiB
	// MaxVolumes is how many named volumes a sandbox can have. Each is a device of its VM.
	MaxVolumes = 3
	// ForkPrefix begins the name of a snapshot that was made only to fork a sandbox.
	ForkPrefix = "fork:"
)

// CheckName refuses what cannot name a namespace, a snapshot or a volume.
func CheckName(name string) error {
	if !syntax.Name.MatchString(name) {
		return fmt.Errorf("%s is not a name: use up to 128 letters, digits, -, _ and ., the first a letter or a digit", message.Quote(name))
	}
	return nil
}

// CheckSnapshotName refuses a name by which a job may neither make nor use a snapshot.
func CheckSnapshotName(name string) error { return CheckName(strings.TrimPrefix(name, ForkPrefix)) }
