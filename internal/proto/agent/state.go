package agent

import (
	"strconv"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// The operations by which a VM is made ready, and by which it is saved and restored.
const (
	// PrepareTrust does all of Trust that needs neither the task nor its authorities, for the boot cache
	// to save. It comes before Setup, and goes on as Trust does. Trust must follow before any command.
	PrepareTrust wire.Op[wire.None, wire.None] = "prepare-trust"
	// Refresh sets a VM's clock, and reseeds its kernel's random numbers.
	Refresh wire.Op[RefreshRequest, wire.None] = "refresh"
	// Freeze, in a VM only, stops every process of the workload, or lets them go on.
	Freeze wire.Op[bool, wire.None] = "freeze"
	// Rename gives a clone a host name of its own. It comes after Setup.
	Rename wire.Op[string, wire.None] = "rename"
	// Adopt makes the main command that came with a clone's memory the main command again. It comes
	// after Setup, and is followed by the frames of package process.
	Adopt wire.Op[AdoptRequest, wire.None] = "adopt"
	// MountVolumes shows the volumes to the workload, under any isolation. It comes after Setup.
	MountVolumes wire.Op[[]Volume, wire.None] = "mount-volumes"
)

// An AdoptRequest says from which byte on to send the command's output.
type AdoptRequest struct {
	OutputAt int64
	// DryRun only checks that there is such a command.
	DryRun bool
}

// RefreshRequest holds what a VM cannot know by itself.
type RefreshRequest struct {
	Now     time.Time
	Entropy [32]byte
}

// A Volume is a disk with an ext4 filesystem.
type Volume struct {
	Target   string
	ReadOnly bool
}

// VolumeDisk returns the serial number of the disk of the nth volume.
func VolumeDisk(n int) string { return "volume" + strconv.Itoa(n) }

// VolumeDir returns where the agent has the nth volume. Under namespace isolation the
// host mounts it there.
func VolumeDir(n int) string { return "/volumes/" + strconv.Itoa(n) }

// Layer saves what a frozen workload has written. The request is followed by Stdin frames
// with a list of directories, separated by NULs: under namespace isolation, those that
// overlay.Replaced returns. The agent answers with an OCI layer in Stdout frames.
const Layer wire.Op[LayerRequest, LayerResponse] = "layer"

// A LayerRequest lists what to leave out, besides the files that the agent itself wrote.
type LayerRequest struct {
	// Step asks only for what a step of a build has written.
	Step bool `json:"step,omitempty"`
	Omit []string
	// Locate are paths that stay in the layer, where symbolic links may give them other names.
	Locate []string `json:",omitempty"`
}

// A LayerResponse has the layer's names for the paths to locate.
type LayerResponse struct {
	Located []string `json:",omitempty"`
}

// UpperDir is where the agent sees the writes to RootDir.
const UpperDir = RootDir + ".scratch/upper"
