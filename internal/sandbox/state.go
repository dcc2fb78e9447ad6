package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// stateVersion is the format of a sandbox's directory, and of what its control socket speaks.
const stateVersion = 1

// A Config describes a sandbox to start.
type Config struct {
	// ID is unique on the host: letters, digits, hyphens and underscores.
	ID     string            `json:"id"`
	Labels map[string]string `json:"labels,omitempty"`
	Plan   plan.Plan         `json:"plan"`
	Image  image.Image       `json:"image"`
	// RecordDir receives the record. Without one, that goes when the sandbox does.
	RecordDir string       `json:"record_dir,omitempty"`
	Copies    []Copy       `json:"copies,omitempty"`
	Vault     vault.Config `json:"vault"`

	// Files maps paths in the sandbox, absolute or in its working directory, to content.
	Files map[string]string `json:"files,omitempty"`
	// FilesDir is where the plan's inputs, verifier files and local workspace are, and no
	// link may lead out of it. Without one they are anywhere, as the starter names them.
	FilesDir string `json:"files_dir,omitempty"`
	// Withheld are paths on the host to leave out of a local workspace, besides the sandbox's own [Config.Hidden].
	Withheld []string `json:"withheld,omitempty"`
	// Evidence makes this a verifier's sandbox. It is the directory with the baseline and
	// the patch to be judged.
	Evidence string `json:"evidence,omitempty"`

	// From is the snapshot that the sandbox starts from. Image has its files, or else
	// those on which its memory was saved.
	From *snapshot.Origin `json:"from,omitempty"`
	// Restore is the directory of that memory, if the machine is restored from it.
	Restore string `json:"restore,omitempty"`
	// SaveAs asks for a snapshot once the command has exited with status 0, while what
	// it left running still runs. The sandbox fails if that does.
	SaveAs *control.SnapshotRequest `json:"save_as,omitempty"`

	// Disks are the files of the named volumes.
	Disks []machine.Volume `json:"disks,omitempty"`

	// Network is the path of the network namespace to dial from and listen in, if
	// that is not the caller's.
	Network string `json:"network,omitempty"`
	Ports   []Port `json:"ports,omitempty"`
	// Forbidden can never be dialled; nor can Vault. An unspecified address stands
	// for all of the host's own.
	Forbidden []netip.AddrPort `json:"forbidden,omitempty"`
	// CPUSet lists the only CPUs to run on, if it is not empty.
	CPUSet string `json:"cpu_set,omitempty"`
	// SharedCPUs, in place of CPUSet, is the path of a cgroup whose CPUs are the only ones
	// to run on, however they change.
	SharedCPUs string `json:"shared_cpus,omitempty"`

	// Detach lets the sandbox outlive its starter. Its command starts only when somebody
	// waits for it, which must be within ClaimWindow.
	Detach bool `json:"detach,omitempty"`
	// Unattended is for a detached sandbox that nobody will wait for. Start claims it,
	// and it leaves nothing but its record, which needs a RecordDir.
	Unattended bool `json:"unattended,omitempty"`
}

// ClaimWindow is how long a detached sandbox stays ready that nobody waits for. Its
// starter must have died before it could remember it.
const ClaimWindow = time.Minute

// A Copy is a directory of the host whose content the workload starts with. Links
// are copied as links, and From must not be one. It need not exist.
type Copy struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Within, if set, is a directory above From whose content is not trusted. From may
	// then be or go through a link, but not one that leads out of Within.
	Within string `json:"within,omitempty"`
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

// A Port is a TCP port of the guest that is reachable from outside.
type Port struct {
	Label string         `json:"label"`
	Host  netip.AddrPort `json:"host"`
	Guest uint16         `json:"guest"`
}

// State is what is stored of a sandbox before its supervisor starts. It never changes.
type State struct {
	Version   int       `json:"version"`
	Host      Host      `json:"host"`
	CreatedAt time.Time `json:"created_at"`
	Config
}

// Cgroup names the sandbox's cgroup.
func (s State) Cgroup() (cgroup.Group, error) { return cgroup.At("paddock/" + s.ID) }

// NewResult returns as much of the sandbox's result as is known from the start.
func (s State) NewResult() record.Result {
	return record.Result{
		Version: record.Version, ID: s.ID, Labels: s.Labels,
		Plan: s.Plan, ImageDigest: s.Image.Digest, CreatedAt: s.CreatedAt, Snapshot: (*record.Snapshot)(s.From),
	}
}

// A Dir is a sandbox's directory. Its supervisor holds a lock on it for as long as
// it lives, and a starter that did not detach holds one on its state file.
type Dir string

func (d Dir) join(name string) string { return filepath.Join(string(d), name) }

func (d Dir) statePath() string   { return d.join("sandbox.json") }
func (d Dir) controlPath() string { return d.join("control.sock") }
func (d Dir) logPath() string     { return d.join("supervisor.log") }

// NoticesPath returns the file of lines that are worth a task event each.
func (d Dir) NoticesPath() string { return d.join("notices") }

// ReadState returns the sandbox's state.
func (d Dir) ReadState() (State, error) {
	data, err := os.ReadFile(d.statePath())
	if err != nil {
		return State{}, err
	}
	var s State
	if err := versioned.Decode(data, stateVersion, &s); err != nil {
		return State{}, fmt.Errorf("read %s: %w", d.statePath(), err)
	}
	return s, nil
}

// AwaitOrphaning blocks until the starter of a sandbox that is not detached has gone.
func (d Dir) AwaitOrphaning() error {
	f, err := awaitLock(d.statePath(), unix.LOCK_EX)
	if err != nil {
		return err
	}
	return f.Close()
}

// Release kills what is left of a sandbox, and frees its cgroup and its disk.
func (d Dir) Release(ctx context.Context, s State) error {
	group, err := s.Cgroup()
	if err == nil {
		err = group.Remove(ctx)
	}
	return errors.Join(err, os.RemoveAll(d.join(machine.DiskFile)), os.RemoveAll(d.join(machine.SuspendedDir)))
}

// Seal ends the log, if there is one, and stores the result: in the record, signed,
// and then in d, where it is the sign that the sandbox ended in good order.
func (d Dir) Seal(s State, log *record.Log, r *record.Result) (err error) {
	r.EndedAt = time.Now().UTC()
	if log != nil {
		err = log.End(r)
	}
	key, sealErr := s.Host.Key()
	if sealErr == nil {
		sealErr = record.Seal(s.RecordDir, *r, key)
	}
	if err = errors.Join(err, sealErr); err != nil {
		r.Note("the record is incomplete: " + err.Error())
	} else if s.RecordDir == string(d) {
		return nil
	}
	if s.Unattended && sealErr == nil {
		return d.Remove()
	}
	if err = record.WriteResult(string(d), *r); err != nil {
		err = errors.Join(err, d.writeEpitaph(*r))
	}
	return err
}

// Remove deletes the directory. The state goes first, so that nobody takes what
// remains for a sandbox that was lost.
func (d Dir) Remove() error { return errors.Join(os.RemoveAll(d.statePath()), os.RemoveAll(string(d))) }

// tryLock locks a file or directory until the result is closed.
func tryLock(path string) (*os.File, error) { return awaitLock(path, unix.LOCK_EX|unix.LOCK_NB) }

// awaitLock locks as flock(2) does, and so cannot be interrupted.
func awaitLock(path string, how int) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(f.Fd()), how)
	}
	if err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

// lock is like tryLock, but waits. It is for locks that are about to be released.
func lock(ctx context.Context, path string) (*os.File, error) {
	for delay := time.Millisecond; ; delay = min(2*delay, 200*time.Millisecond) {
		if f, err := tryLock(path); !errors.Is(err, unix.EWOULDBLOCK) {
			return f, err
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}
