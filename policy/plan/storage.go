package plan

import (
	"fmt"
	"maps"
	"slices"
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
	// KeptDisk names the disk of an ended sandbox, whose files this one starts with.
	KeptDisk string `json:"kept_disk,omitempty"`
	// Setup is a command whose result the node keeps, and starts the sandbox from.
	Setup        []string      `json:"setup,omitempty"`
	NamedVolumes []NamedVolume `json:"volumes,omitempty"`
	// ImageMounts are in the order of their paths.
	ImageMounts []ImageMount `json:"image_mounts,omitempty"`
	Quota       Quota        `json:"quota"`
	// SetupWithoutWorkspace runs Setup before the workspace is made, so that its result does not depend on that.
	SetupWithoutWorkspace bool `json:"setup_without_workspace,omitempty"`
}

// A Quota bounds what one namespace keeps on one node.
type Quota struct {
	Snapshots     int  `json:"snapshots"`
	SnapshotSpace Size `json:"snapshot_space"`
	VolumeSpace   Size `json:"volume_space"`
	// KeptDiskSpace is the space of kept disks at which the namespace starts nothing more.
	KeptDiskSpace Size `json:"kept_disk_space,omitempty"`
}

// A NamedVolume is a disk that outlives its sandbox.
type NamedVolume struct {
	Name string `json:"name"`
	Path string `json:"path"`
	// Size is zero for that of the volume as it is, or DefaultVolumeSize for a new one.
	Size Size `json:"size,omitempty"`
}

// An ImageMount is an image whose files a sandbox can read at a path.
type ImageMount struct {
	Path string `json:"path"`
	// Image and AnonymousPull are as in a [Plan].
	Image         string `json:"image"`
	AnonymousPull bool   `json:"anonymous_pull,omitempty"`
}

// ownerMark comes between the name of a volume and that of the API key that it belongs to.
const ownerMark = ".key-"

// OwnedVolumeName returns the name of the volume that an API key has in place of the named one.
func OwnedVolumeName(name, owner string) string { return name + ownerMark + owner }

// SplitName undoes [OwnedVolumeName]. The owner is empty if the volume belongs to no key.
func (v NamedVolume) SplitName() (name, owner string) {
	name, owner, _ = strings.Cut(v.Name, ownerMark)
	return name, owner
}

const (
	// DefaultVolumeSize is the size of a new volume for which none was given.
	DefaultVolumeSize = GiB
	// MaxVolumes is how many named volumes and image mounts a sandbox can have together. Each is a device of its VM.
	MaxVolumes = 3
	// ForkPrefix begins the name of a snapshot that was made only to fork a sandbox.
	ForkPrefix = "fork:"
	// KeptDiskPrefix begins the name of every kept disk.
	KeptDiskPrefix = "disk-"
	// PausedPrefix begins the name of the snapshot of a sandbox that is paused to disk. The
	// sandbox's ID follows.
	PausedPrefix = "paused."
	// MovePrefix begins the name of the snapshot of a sandbox that is on its way to another node.
	MovePrefix = PausedPrefix + "move."
)

// CheckName refuses what cannot name a namespace, a snapshot or a volume.
func CheckName(name string) error {
	if !syntax.Name.MatchString(name) {
		return fmt.Errorf("%s is not a name: use up to 128 letters, digits, -, _ and ., the first a letter or a digit", message.Quote(name))
	}
	return nil
}

// ContinuesTask reports whether a sandbox that starts from the snapshot with this name is the
// same task as the one that was saved, and so keeps its inputs and its budgets.
func ContinuesTask(snapshot string) bool {
	return strings.HasPrefix(snapshot, ForkPrefix) || strings.HasPrefix(snapshot, PausedPrefix)
}

// CheckSnapshotName refuses a name by which a job may neither make nor use a snapshot.
func CheckSnapshotName(name string) error {
	if step, ok := strings.CutPrefix(name, StepPrefix); ok {
		return CheckName(step)
	}
	return CheckName(strings.TrimPrefix(name, ForkPrefix))
}

// CheckKeptDiskName refuses what cannot name a kept disk.
func CheckKeptDiskName(name string) error {
	if !strings.HasPrefix(name, KeptDiskPrefix) || CheckName(name) != nil {
		return fmt.Errorf("%s is not the name of a kept disk: `paddock ls --kept` lists them", message.Quote(name))
	}
	return nil
}

// A Volume is a directory of the host that the sandbox starts with a copy of.
type Volume struct {
	HostPath string `json:"host_path"`
	// Within is the entry of the profile's host_paths that has HostPath. Whoever
	// opens HostPath must follow no link out of it.
	Within      string `json:"within"`
	Destination string `json:"destination"`
	// Writable has the copy's files written back when the task ends.
	Writable bool `json:"writable,omitempty"`
}

// OwnEnv returns the variables that the job chose: not the placeholders of its
// credentials, nor those by which Nomad describes one allocation.
func (p Plan) OwnEnv() map[string]string {
	env := map[string]string{}
	for name, value := range p.Env {
		if !strings.HasPrefix(name, "NOMAD_") {
			env[name] = value
		}
	}
	for _, c := range p.Credentials {
		for _, name := range c.Variables() {
			delete(env, name)
		}
		if c.Protocol == ProtocolPostgres && env[PostgresRootsVariable] == TrustBundle {
			delete(env, PostgresRootsVariable)
		}
	}
	return env
}

// ForSetup returns the plan of the sandbox that runs the set-up command. It leaves out
// what is particular to one task, so that tasks with the same set-up can share its result.
func (p Plan) ForSetup() Plan {
	p.Entrypoint, p.Command = []string{""}, p.Storage.Setup
	if p.Storage.SetupWithoutWorkspace {
		p.Workspace, p.WorkDir = nil, "/"
	}
	p.Limits.Timeout, p.Limits.Output = p.Limits.FiniteTimeout(), p.Limits.FiniteOutput()
	p.Storage.Setup, p.Storage.NamedVolumes, p.Verifier, p.Artifacts = nil, nil, nil, nil
	p.HostVolumes = slices.DeleteFunc(slices.Clone(p.HostVolumes), func(v Volume) bool { return v.Writable })
	p.Idle, p.Env = Idle{}, maps.Clone(p.Env)
	maps.DeleteFunc(p.Env, func(name, _ string) bool {
		return strings.HasPrefix(name, "NOMAD_") && name != "NOMAD_TASK_DIR" && name != "NOMAD_ALLOC_DIR"
	})
	return p
}
