// Package agent is the protocol between a supervisor and its guest agent. The
// supervisor calls and the agent serves.
//
// These messages are a stored format. A snapshot's memory holds a running agent, so a
// supervisor must be able to drive the agent of every earlier build with the same
// [Version]. That covers packages link, wire, process and interact too, and all that the
// messages carry. Never rename an operation or a field, and add only what an older agent
// may ignore or refuse. See docs/formats.md.
package agent

import (
	"strconv"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
)

// Version is the version of the protocol. Memory that was saved with another is refused.
const Version = 1

// The agent's first argument says how it was started, and so where its channel to
// the supervisor is.
const (
	// OverVsock: in a VM. The agent dials the host on VsockPort.
	OverVsock = "vsock"
	// OverSerial: in a VM. The channel is the virtio port named SerialPort.
	OverSerial = "virtio-serial"
	// InNamespace: on the host. The channel is descriptor 3, the second argument
	// counts the descriptors after it, which join the workload's cgroup, and RootDir
	// and CgroupDir are mounted.
	InNamespace = "namespace"
)

// DoNothing is a first argument that makes the agent a program that only succeeds,
// for a probe to run.
const DoNothing = "true"

// Where the agent finds things.
const (
	VsockPort   = 1024
	SerialPort  = "paddock"
	RootDir     = "/rootfs"
	CgroupDir   = "/cgroup" // where the workload's cgroup is shown
	ScratchDisk = "scratch" // a serial number
	KeptDisk    = "kept"    // likewise
)

// LayerDisk returns the serial number of the disk with an image's nth layer.
func LayerDisk(n int) string { return "layer" + strconv.Itoa(n) }

// Devices lists the character devices that a workload gets.
func Devices() []string {
	return []string{"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"}
}

// The operations, in the order in which a supervisor calls them.
const (
	// Hello does nothing, and so shows that the agent is up.
	Hello wire.Op[wire.None, wire.None] = "hello"
	// Prepare makes the workload's namespaces, and does all else that is the same for
	// every task of one shape. It comes once, and not at all to a VM that was restored.
	Prepare wire.Op[PrepareRequest, wire.None] = "prepare"
	// Setup gives those namespaces their task. It comes before the rest, and once from
	// each supervisor.
	Setup wire.Op[SetupRequest, SetupResponse] = "setup"
	// Trust adds PEM certificates to the image's authorities. Its response is followed by
	// Stdin frames with others to stand in for the image's, and then by a second response.
	Trust wire.Op[[]byte, wire.None] = "trust"
	// Unpack is followed by a tar archive in Stdin frames, and ends with a None
	// once the files are in place and belong to the workload's user. Unlike
	// interact.Unpack it writes as root, and replaces whatever is in the way.
	Unpack wire.Op[UnpackRequest, wire.None] = "unpack"
	// WriteFile replaces a file.
	WriteFile wire.Op[File, wire.None] = "write-file"
	// Audit, in a VM only, is followed by an ebpf.Batch at least every
	// ebpf.Heartbeat, until Finish.
	Audit wire.Op[wire.None, wire.None] = "audit"
	// Run starts a command exactly as the task's own, and is followed by the frames of
	// package process. Unlike with interact.Start, callers cannot list or attach to the command.
	Run wire.Op[RunRequest, RunResponse] = "run"
	// Signal signals the main command.
	Signal wire.Op[syscall.Signal, wire.None] = "signal"
	// Sync writes the workload's files to its disk. It also serves after Finish.
	Sync wire.Op[wire.None, wire.None] = "sync"
	// Finish kills every process of the workload.
	Finish wire.Op[wire.None, Report] = "finish"
)

// PrepareRequest describes a machine.
type PrepareRequest struct {
	// SharedMemory is the size of /dev/shm in bytes.
	SharedMemory int64
	Privileged   bool

	// The rest is for a VM.

	Layers int
	// Kept puts the files of the KeptDisk over those of the layers.
	Kept             bool `json:",omitempty"`
	Audit, FullAudit bool
	// AuditTypes are the kernel types that the audit needs. If they are nil, the guest
	// finds them itself, which is slower.
	AuditTypes []byte
}

// SetupRequest holds what all of a workload's commands have in common.
type SetupRequest struct {
	// Pids is for a VM; under namespace isolation the host sets the limit.
	Pids    int
	Seccomp seccomp.Profile

	User    string
	Env     map[string]string
	WorkDir string
	// ImageWorkDir is created if the image names it but lacks it, as Docker does.
	ImageWorkDir string
}

// SetupResponse describes the guest.
type SetupResponse struct {
	// HasRoots says that the image has certificate authorities of its own.
	HasRoots bool
}

// UnpackRequest names the directory to fill.
type UnpackRequest struct{ Dir string }

// A File is a small file that all may read.
type File struct {
	Path    string
	Content []byte
}

// RunRequest describes a command.
type RunRequest struct {
	Argv []string
	TTY  bool
	// Size is that of the terminal at first, or zero for 24 by 80.
	Size process.Size `json:",omitzero"`
	// Main marks the task's own command, whose end is the end of the workload.
	Main bool
	// KeepChildren lets what the main command has started outlive it, for a snapshot.
	KeepChildren bool `json:"Keep"`
	// DryRun only checks that the command could be started.
	DryRun bool `json:"Rehearse,omitempty"`
}

// RunResponse is empty if the command started.
type RunResponse struct {
	Failure  string
	ExitCode int
}

// A Report says which limits the workload ran into.
type Report struct {
	// Hits is set in a VM only.
	Hits     cgroup.Hits
	DiskFull bool
}
