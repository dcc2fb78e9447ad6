package sandbox

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/keptdisk"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// A Role says why a sandbox exists.
type Role string

// The roles.
const (
	// Task runs a user's command.
	Task Role = "task"
	// Setup runs a task's set-up command, and saves the result for the task to start from.
	Setup Role = "setup"
	// Resolver looks up the ref of a task's git workspace, to tell whether its set-up is up to date.
	Resolver Role = "resolver"
	// Verifier judges the changes that a task made.
	Verifier Role = "verifier"
	// Probe shows that an isolation works on this host.
	Probe Role = "probe"
)

// A Lifetime says what a sandbox's life is tied to.
type Lifetime string

// The lifetimes.
const (
	// Attached sandboxes run their command at once, and end when their starter does.
	Attached Lifetime = "attached"
	// Detached sandboxes outlive their starter, and stay until they are destroyed. The
	// command is held until [Sandbox.Release], which must come within [ReleaseWindow].
	Detached Lifetime = "detached"
	// Unattended sandboxes outlive their starter. The command is held as a detached one is,
	// but [Host.Spawn] releases it. Nobody waits for such a sandbox, so it removes all of
	// itself but its record, which needs a RecordDir.
	Unattended Lifetime = "unattended"
)

// ReleaseWindow is how long a detached sandbox holds its command. If nobody has released
// it by then, its starter must have died before it could remember the sandbox.
const ReleaseWindow = time.Minute

// A Config describes a sandbox to start. Set-ups and verifiers inherit every field of
// their task's that [Config.ForSetup] and [Config.ForVerifier] do not replace.
type Config struct {
	// ID is unique on the host: letters, digits, hyphens and underscores.
	ID   string `json:"id"`
	Role Role   `json:"role"`
	// Lifetime is stored as two flags: see [Manifest.MarshalJSON].
	Lifetime Lifetime          `json:"-"`
	Labels   map[string]string `json:"labels,omitempty"`
	Plan     plan.Plan         `json:"plan"`
	// Permission is what a Nomad node's policy permitted as the sandbox started. That may be less than its plan.
	Permission *plan.Permission `json:"permission,omitempty"`
	// RecordDir receives the record. Without one, the record is removed with the sandbox.
	RecordDir string `json:"record_dir,omitempty"`
	// HashOutput puts the hashes of the command's output in the result, for a starter that
	// stores the output itself.
	HashOutput bool `json:"hash_output,omitempty"`
	// Terminal gives the command a terminal of that size, in place of pipes.
	Terminal *process.Size `json:"terminal,omitempty"`
	// SaveAs asks for a snapshot once the command has exited with status 0, while the
	// processes that it left still run. If the snapshot fails, so does the sandbox.
	SaveAs *control.SnapshotRequest `json:"save_as,omitempty"`

	// Image has the files that the sandbox starts with, or those under the memory in Restore.
	Image image.Image `json:"image"`
	// From is the snapshot that the sandbox starts from, if any.
	From *snapshot.Origin `json:"from,omitempty"`
	// Restore is the directory of that snapshot's memory, if the machine is restored from it.
	Restore string `json:"restore,omitempty"`
	// Pristine is what verifiers start from in place of those three, if an agent has run in that snapshot.
	Pristine *snapshot.Pristine `json:"pristine,omitempty"`
	// RestoredInputs are the paths at which the restored machine has inputs.
	RestoredInputs []string `json:"restored_inputs,omitempty"`
	// MoveName names the snapshot in which the sandbox would move. Its task has the same on every node.
	MoveName string `json:"move_name,omitempty"`
	// Move is set if the sandbox goes on from that snapshot.
	Move *snapshot.Move `json:"move,omitempty"`
	// Kept describes the plan's kept disk, whose files lie over those of Image.
	Kept *keptdisk.Contents `json:"kept,omitempty"`

	// Commit, if set, is fetched in place of the one that the workspace's ref names now.
	Commit string `json:"commit,omitempty"`

	Copies []Copy `json:"copies,omitempty"`
	// Files maps paths in the sandbox, absolute or in its working directory, to content.
	Files map[string]string `json:"files,omitempty"`
	// FilesDir holds the plan's inputs, verifier files and local workspace, and no link may
	// lead out of it. If it is empty, they may be anywhere.
	FilesDir string `json:"files_dir,omitempty"`
	// ExtraExcludedPaths are more paths on the host to leave out of a local workspace:
	// see [Config.ExcludedPaths].
	ExtraExcludedPaths []string `json:"withheld,omitempty"`
	// UserIgnore has the patterns of the invoking user's global ignore file, for a local workspace.
	UserIgnore string `json:"user_ignore,omitempty"`
	// Evidence is the directory with the baseline and the patch that a verifier judges.
	Evidence string `json:"evidence,omitempty"`

	Vault vault.Config `json:"vault"`
	// Payer is filled in by the node if it is empty, and replaced in a fork.
	Payer plan.Payer `json:"payer,omitzero"`
	// Network is the path of the network namespace to dial from and listen in, if
	// that is not the starter's.
	Network string `json:"network,omitempty"`
	Ports   []Port `json:"ports,omitempty"`
	// GroupPorts are those of the task's Nomad group. The workload reaches whichever of the
	// group's tasks listens on one.
	GroupPorts []GroupPort `json:"group_ports,omitempty"`
	// Forbidden can never be dialled; nor can Vault. An unspecified address stands
	// for all of the host's own.
	Forbidden []netip.AddrPort `json:"forbidden,omitempty"`
	// CPUSet lists the only CPUs to run on, if it is not empty.
	CPUSet string `json:"cpu_set,omitempty"`
	// SharedCPUs, in place of CPUSet, is the path of a cgroup whose CPUs are the only ones
	// to run on, however they change.
	SharedCPUs string `json:"shared_cpus,omitempty"`
}

// A Port is a TCP port of the guest that is reachable from outside.
type Port struct {
	Label string         `json:"label"`
	Host  netip.AddrPort `json:"host"`
	Guest uint16         `json:"guest"`
}

// A GroupPort is a TCP port that a Nomad group declares.
type GroupPort struct {
	// Host is the address that Nomad assigned.
	Host netip.AddrPort `json:"host"`
	// Inner is its number in the sandbox's Network.
	Inner uint16 `json:"inner"`
}

// AllocVariable names the allocation in the environment of a supervisor that has GroupPorts,
// as it does in that of Nomad's other tasks.
const AllocVariable = "NOMAD_ALLOC_ID"

// A Copy is a directory of the host whose content the workload starts with. As one of a
// config's Copies, it gets the host's later changes too. Links are copied as links,
// and From must not be one. It need not exist.
type Copy struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Within, if set, is a directory above From whose content is not trusted. From may
	// then be or go through a link, but not one that leads out of Within.
	Within string `json:"within,omitempty"`
	// Shared marks the directory of a Nomad group, which takes the workload's changes.
	Shared bool `json:"shared,omitempty"`
}

const (
	// LogsDir is where a shared copy has the output of the group's tasks.
	LogsDir = "logs"
	// IncomingPrefix starts the name of a directory of the host in which a task's files wait.
	IncomingPrefix = ".paddock-incoming"
)

// Withholds reports whether a file below From stays out of the sandbox.
func (c Copy) Withholds(name string) bool {
	return c.Shared && (strings.HasPrefix(name, LogsDir+"/") || strings.HasPrefix(name, IncomingPrefix) || !workspace.IsPlain(name))
}

// VolumeCopy returns the copy that gives the workload a volume of the host.
func VolumeCopy(v plan.Volume) Copy {
	return Copy{From: v.HostPath, To: v.Destination, Within: v.Within}
}

// OpenWithin opens From, for a Copy that has Within.
func (c Copy) OpenWithin() (*os.File, error) {
	below, err := filepath.Rel(c.Within, c.From)
	if err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(c.Within)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	return root.OpenFile(below, os.O_RDONLY|unix.O_DIRECTORY, 0)
}

// MayAskForHosts reports whether anybody is there to answer the workload's requests for hosts.
// Nobody is for a trial, whose score must not depend on who was watching.
func (c Config) MayAskForHosts() bool { return c.Role == Task && !c.HashOutput }

// Used returns what the sandbox had consumed before it moved here.
func (c Config) Used() snapshot.Used {
	if c.Move == nil {
		return snapshot.Used{}
	}
	return c.Move.Used
}

// PlanLeft returns the plan with what remains of its limits on this node.
func (c Config) PlanLeft() plan.Plan {
	if c.Move == nil {
		return c.Plan
	}
	return c.Move.Used.LeftOf(c.Plan)
}

// NewID returns a random sandbox ID that starts with prefix.
func NewID(prefix string) string { return prefix + "-" + strings.ToLower(rand.Text()[:12]) }

func (c Config) validate() error {
	switch {
	case !slices.Contains([]Role{Task, Setup, Resolver, Verifier, Probe}, c.Role):
		return fmt.Errorf("%q is not a role", c.Role)
	case !slices.Contains([]Lifetime{Attached, Detached, Unattended}, c.Lifetime):
		return fmt.Errorf("%q is not a lifetime", c.Lifetime)
	case c.Lifetime == Unattended && c.RecordDir == "":
		return errors.New("an unattended sandbox needs a directory for its record")
	}
	return nil
}
