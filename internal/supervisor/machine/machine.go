// Package machine starts the machine in which a guest agent runs: a Cloud
// Hypervisor VM, a QEMU VM, or a set of namespaces on the host.
//
// Its caller has mount and pid namespaces of its own, and cleans up by ending.
package machine

import (
	"context"
	"net"
	"os"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// FreezeTimeout is how long a workload's processes may take to stop, or to go on.
const FreezeTimeout = 30 * time.Second

// A Machine is a VM or a set of namespaces, with an agent in it. The methods that take a
// context are called one at a time, and the others are safe for concurrent use.
type Machine interface {
	// Name is what messages call the machine, such as "VM".
	Name() string
	// Description names the isolation and what it runs on.
	Description() string
	// Agent is the connection to the guest agent, which may still be booting.
	Agent() *wire.Client

	// Ping waits until the agent answers.
	Ping(context.Context) error
	// Prepare does all of a boot that does not depend on the task. A restored VM skips it.
	Prepare(context.Context) error
	// Refresh gives a guest with its own kernel the time, and random numbers that no other has.
	Refresh(context.Context) error

	// Pause stops the workload with no help from the guest. The agent may stop too.
	Pause(context.Context) error
	// Resume undoes Pause. The guest needs a Refresh afterwards.
	Resume(context.Context) error
	// Freeze stops the workload, and leaves the agent running.
	Freeze(context.Context) error
	// Thaw undoes Freeze. It refreshes the guest first, which may have been saved meanwhile.
	Thaw(context.Context) error
	// ReplacedDirs returns the list that [agent.Layer] needs. The workload must be frozen.
	ReplacedDirs(context.Context) ([]string, error)

	// Finish kills the workload, and reports the limits that it ran into. The agent goes on.
	Finish(context.Context) (agent.Report, error)
	// Died reports whether the agent has stopped answering because the machine has exited.
	// If the connection is closed, it waits a little for the exit.
	Died() bool
	// AwaitExit waits for the machine to exit.
	AwaitExit() Exit
	// Close kills the machine, and waits until it has gone.
	Close()
}

// An Exit says why a machine has exited.
type Exit struct {
	// Reason may be hostile.
	Reason string
	// Orderly means that nothing killed the machine, and that it did not fail. So a VM's
	// guest has panicked, reset or powered off, unless its VMM was asked to terminate.
	Orderly bool
}

// A Saver is a machine whose memory can be written to disk.
type Saver interface {
	Machine
	// Save writes the machine in an empty directory, for [Factory.Start] to make clones of,
	// and lets it go on. The guest's clock may have stopped meanwhile.
	Save(ctx context.Context, dir string) error
	// Suspend moves the machine to the sandbox's directory, and frees its memory. The
	// connection to the agent stays open. If there is no room, the machine goes on.
	Suspend(context.Context) error
	// Restore undoes Suspend. If it fails, the machine has exited.
	Restore(context.Context) error
}

// A Volatile machine's flushes stop short of the host's disk, since nothing reads its own disk after a
// power cut unless that is kept. They would slow its start and its end, and every other user of the host's disk.
type Volatile interface {
	// MakeDurable has flushes reach the host's disk from now on.
	MakeDurable() error
}

// A Dialer is a machine whose agent may open no socket, so that the host dials in its place.
type Dialer interface {
	// DialLoopback connects to a port in the machine's own network. It is safe for concurrent use.
	DialLoopback(ctx context.Context, port uint16) (*net.TCPConn, error)
	// OpenNetwork opens that network's namespace.
	OpenNetwork() (*os.File, error)
}
