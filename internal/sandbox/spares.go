package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

const (
	// DefaultSpares is how many spares a long-lived process keeps at most.
	DefaultSpares = 4
	// maxSpares bounds that setting. Each takes memory, and a block of user IDs.
	maxSpares = 256

	sparesDir = "spares"
	// spareLifetime is how long a spare waits. So an idle node has no probes attached,
	// and keeps no removed image's layers open.
	spareLifetime = 2 * time.Minute
	// replaceDelay lets a short command end before the next spare competes with it.
	replaceDelay = 100 * time.Millisecond
	// rememberedStarts is how far back a keeper looks for another start of the same image.
	rememberedStarts = 16
)

// IsSpare reports whether the supervisor is started ahead of its task.
func (b Brief) IsSpare() bool { return filepath.Base(filepath.Dir(string(b.Dir))) == sparesDir }

// Spares keeps supervisors that have prepared a sandbox and have no task. Each start is followed by
// one new spare like it, so they are as many as recently started at once, and of the same outlines.
// A spare is assigned once, and ends with this process until then. A nil Spares keeps none.
// It is safe for concurrent use.
type Spares struct {
	running sync.WaitGroup // counts the spares that are being started, are idle or are ending

	mu     sync.Mutex
	limit  int
	idle   []*spare  // oldest first
	recent []Outline // of the last starts
}

type spare struct {
	*launched
	outline Outline
	dir     Dir
	// fate takes one value, from whoever removes the spare from the idle ones: whether it was assigned.
	fate chan bool
}

// NewSpares returns a keeper of at most limit spares. It starts none before the first sandbox.
func NewSpares(limit int) (*Spares, error) {
	if limit < 0 || limit > maxSpares {
		return nil, fmt.Errorf("%d is not from 0 to %d", limit, maxSpares)
	}
	return &Spares{limit: limit}, nil
}

// Close ends the idle spares, and returns when nothing is left of them.
func (s *Spares) Close() {
	if s == nil {
		return
	}
	s.mu.Lock()
	s.limit = 0
	s.trim()
	s.mu.Unlock()
	s.running.Wait()
}

// trim dismisses the oldest spares beyond the limit. The caller holds mu.
func (s *Spares) trim() {
	for ; len(s.idle) > s.limit; s.idle = s.idle[1:] {
		s.idle[0].dismiss()
	}
}

// dismiss has a spare clean up and end. It may be nil.
func (s *spare) dismiss() {
	if s != nil {
		_ = s.conn.Close()
		s.fate <- false
	}
}

func (o Outline) equals(other Outline) bool { return reflect.DeepEqual(o, other) }

func (o Outline) withoutMachine() Outline {
	o.Image, o.Snapshot = image.Image{}, ""
	return o
}

// forSpare leaves out the machine if its disk could not be moved to a sandbox's directory.
func (o Outline) forSpare() Outline {
	var from, to unix.Statx_t
	fromErr := unix.Statx(unix.AT_FDCWD, o.Host.path(), 0, unix.STATX_MNT_ID, &from)
	toErr := unix.Statx(unix.AT_FDCWD, o.Host.path("sandboxes"), 0, unix.STATX_MNT_ID, &to)
	if fromErr != nil || toErr != nil || from.Mnt_id != to.Mnt_id || from.Dev_minor != to.Dev_minor {
		return o.withoutMachine()
	}
	return o
}

// take returns a spare that fits an outline, or nil. It may still be preparing.
func (s *Spares) take(o Outline) *spare {
	if s == nil {
		return nil
	}
	for _, wanted := range []Outline{o.forSpare(), o.withoutMachine()} {
		for {
			found := s.remove(func(idle *spare) bool { return idle.outline.equals(wanted) })
			if found == nil {
				break
			}
			if found.hasOurMounts() {
				return found
			}
			found.dismiss()
		}
	}
	return nil
}

// remove takes the oldest of the idle spares that matches, or returns nil.
func (s *Spares) remove(matches func(*spare) bool) *spare {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.idle, matches)
	if i < 0 {
		return nil
	}
	found := s.idle[i]
	s.idle = slices.Delete(s.idle, i, i+1)
	return found
}

// hasOurMounts reports whether the spare sees the files that a new supervisor would. Later
// mounts reach its namespace only if they are below a shared one, as all are under systemd.
func (s *spare) hasOurMounts() bool {
	ours, ourErr := mountsOf("self")
	its, itsErr := mountsOf(fmt.Sprint(s.pid))
	return ourErr == nil && itsErr == nil && slices.Equal(ours, its)
}

// mountsOf lists the device, root, place and options of each of a process's mounts, but not /proc,
// which a supervisor covers.
func mountsOf(process string) (mounts []string, err error) {
	table, err := os.ReadFile("/proc/" + process + "/mountinfo")
	for line := range strings.Lines(string(table)) {
		if fields := strings.SplitN(line, " ", 7); len(fields) == 7 && fields[4] != "/proc" {
			mounts = append(mounts, strings.Join(fields[2:6], " "))
		}
	}
	slices.Sort(mounts)
	return mounts, err
}

// replace starts a spare for the next sandbox like one that has just started. It has a machine
// only if the image has come twice, or else tasks that each have their own would waste one each.
func (s *Spares) replace(o Outline) {
	if s == nil || o.Network != "" || o.Alloc != "" || o.CPUSet != "" { // these are one allocation's
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.limit == 0 {
		return
	}
	isRepeat := slices.ContainsFunc(s.recent, o.equals)
	s.recent = append(s.recent[max(0, len(s.recent)+1-rememberedStarts):], o)
	if !isRepeat {
		o = o.withoutMachine()
	}
	s.running.Go(func() {
		time.Sleep(replaceDelay)
		s.keep(o.forSpare())
	})
}

// keep starts a spare, and looks after it until it is taken or has ended. Errors are left to
// the next start, which has no spare and meets them itself.
func (s *Spares) keep(o Outline) {
	if s.hasEnough(o) {
		return
	}
	kept, err := startSpare(o)
	if err != nil {
		return
	}
	s.mu.Lock()
	s.idle = append(s.idle, kept)
	s.trim()
	s.mu.Unlock()

	// It sends nothing, so this returns when it has withdrawn, died, expired, or been dismissed or assigned.
	_ = kept.conn.SetReadDeadline(time.Now().Add(spareLifetime))
	_, _ = kept.conn.Read(make([]byte, 1))
	s.remove(func(idle *spare) bool { return idle == kept }).dismiss()
	isAssigned := <-kept.fate
	if isAssigned {
		return
	}
	<-kept.reaped
	_ = kept.dir.removeDeadSpare(context.Background()) // or else a sweep does
}

func (s *Spares) hasEnough(o Outline) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	alike := slices.DeleteFunc(slices.Clone(s.idle), func(idle *spare) bool { return !idle.outline.equals(o) })
	return len(alike) >= s.limit
}

func startSpare(o Outline) (*spare, error) {
	dir := Dir(o.Host.path(sparesDir, NewID("spare")))
	process, err := launch(Brief{o, dir}, nil)
	if err != nil {
		return nil, err
	}
	return &spare{process, o, dir, make(chan bool, 1)}, nil
}

// sweepSpares removes what is left of spares that were killed together with their keeper.
func (h Host) sweepSpares(ctx context.Context) (err error) {
	entries, _ := os.ReadDir(h.path(sparesDir)) // there may be none yet
	for _, entry := range entries {
		err = errors.Join(err, Dir(h.path(sparesDir, entry.Name())).removeDeadSpare(ctx))
	}
	return err
}

// removeDeadSpare removes a spare's cgroup and directory, if that is still there and has no owner.
func (d Dir) removeDeadSpare(ctx context.Context) error {
	parentLock, err := flock.BlockOpen(filepath.Dir(string(d)), flock.Exclusive)
	if err != nil {
		return fmt.Errorf("sweep %s: %w", d, err)
	}
	owner, err := tryLock(string(d))
	flock.Release(parentLock)
	if err != nil {
		return nil // it is alive, or gone
	}
	defer owner.Close()
	group, err := d.Cgroup()
	if err == nil {
		err = group.Remove(ctx)
	}
	if err != nil {
		return fmt.Errorf("sweep %s: %w", d, err)
	}
	return errors.Join(ebpf.Sweep(), d.Remove())
}
