package testbed

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cilium/ebpf"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// A Watch knows every sandbox that one state directory has held, and so can tell
// their traces from those of other sandboxes on the machine. A spare counts as a
// sandbox, except while it is idle and its keeper lives.
type Watch struct {
	stateDir string
	inotify  int
	ids      map[string]bool // with the names of spares
	kept     map[string]bool // the spares that were idle, and had a keeper, at the last look
	// eBPF IDs only grow, so objects up to these were there before.
	lastProgram ebpf.ProgramID
	lastMap     ebpf.MapID
}

// NewWatch starts to watch a state directory, making it if need be.
func NewWatch(stateDir string) (*Watch, error) {
	if !entered {
		return nil, errNotEntered
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("watch %s: %w", stateDir, err)
	}
	for _, name := range []string{"sandboxes", "spares"} {
		dir := filepath.Join(stateDir, name)
		err := os.MkdirAll(dir, 0o700)
		if err == nil {
			_, err = unix.InotifyAddWatch(fd, dir, unix.IN_CREATE|unix.IN_MOVED_TO)
		}
		if err != nil {
			unix.Close(fd)
			return nil, fmt.Errorf("watch %s: %w", dir, err)
		}
	}
	return &Watch{
		stateDir: stateDir, inotify: fd, ids: map[string]bool{},
		lastProgram: lastID(ebpf.ProgramGetNextID), lastMap: lastID(ebpf.MapGetNextID),
	}, nil
}

// Close ends the watch.
func (w *Watch) Close() error { return unix.Close(w.inotify) }

// Check returns an error that lists what the sandboxes have left behind, if
// anything. The kernel frees some things a moment after their last user has
// gone, so only what stays for a while counts.
func (w *Watch) Check(ctx context.Context) error {
	var stayed []string
	return Await(ctx, 15*time.Second, func() error {
		found, err := w.Leaks()
		if err != nil {
			return err
		}
		if stayed != nil {
			found = slices.DeleteFunc(found, func(leak string) bool { return !slices.Contains(stayed, leak) })
		}
		stayed = found
		if len(stayed) > 0 {
			return fmt.Errorf("left behind:\n\t%s", strings.Join(stayed, "\n\t"))
		}
		return nil
	})
}

// Leaks describes each trace that the sandboxes have on the host right now.
func (w *Watch) Leaks() ([]string, error) {
	if err := w.findKept(); err != nil {
		return nil, err
	}
	w.readIDs()
	var (
		leaks []string
		errs  []error
	)
	for _, find := range []func() ([]string, error){
		w.directories, w.processes, w.cgroups, w.mounts, w.loopDevices, networkDevices, w.ebpfObjects,
	} {
		found, err := find()
		leaks, errs = append(leaks, found...), append(errs, err)
	}
	return leaks, errors.Join(errs...)
}

func (w *Watch) findKept() error {
	spares, err := Spares(w.stateDir)
	w.kept = map[string]bool{}
	for name, pid := range spares {
		keeper, _, _ := strings.Cut(commandOf(parentOf(pid)), " ")
		if strings.Contains(filepath.Base(keeper), "paddock") {
			w.kept[name] = true
		}
	}
	return err
}

// mustBeGone reports whether a name is that of a sandbox, or of a spare that is not kept.
func (w *Watch) mustBeGone(name string) bool { return w.ids[name] && !w.kept[name] }

// readIDs learns of the sandboxes made since the last call, even if they are gone.
func (w *Watch) readIDs() {
	buf := make([]byte, 64<<10)
	for {
		n, err := unix.Read(w.inotify, buf)
		if err != nil {
			return
		}
		for events := buf[:n]; len(events) > 0; {
			const header = unix.SizeofInotifyEvent // ends with the length of the name
			end := header + int(binary.NativeEndian.Uint32(events[header-4:]))
			if id := string(bytes.TrimRight(events[header:end], "\x00")); id != "" {
				w.ids[id] = true
			}
			events = events[end:]
		}
	}
}

func (w *Watch) directories() (leaks []string, err error) {
	entries, err := os.ReadDir(filepath.Join(w.stateDir, "sandboxes"))
	for _, entry := range entries {
		leaks = append(leaks, "sandbox directory "+entry.Name())
	}
	spares, _ := os.ReadDir(filepath.Join(w.stateDir, "spares")) // a test may have removed it
	for _, entry := range spares {
		if !w.kept[entry.Name()] {
			leaks = append(leaks, "spare directory "+entry.Name())
		}
	}
	return leaks, err
}

// processes finds supervisors by their arguments and the rest by their cgroups.
func (w *Watch) processes() (leaks []string, err error) {
	all, err := Processes()
	for _, p := range all {
		_, spare, _ := strings.Cut(p.Command, w.stateDir+"/spares/")
		if w.mustBeGone(p.Cgroup) || w.mustBeGone(spare) || strings.Contains(p.Command, w.stateDir+"/sandboxes/") {
			leaks = append(leaks, fmt.Sprintf("process %d (%s)", p.PID, p.Command))
		}
	}
	return leaks, err
}

func (w *Watch) cgroups() (leaks []string, err error) {
	roots, err := cgroupRoots()
	for _, id := range slices.Sorted(maps.Keys(w.ids)) {
		for _, root := range roots {
			dir := filepath.Join(root, "paddock", id)
			if _, err := os.Stat(dir); err == nil && !w.kept[id] {
				leaks = append(leaks, "cgroup "+dir)
			}
		}
	}
	return leaks, err
}

// cgroupRoots returns the top of every hierarchy, of either version.
func cgroupRoots() (roots []string, err error) {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	for _, m := range mounts {
		roots = append(roots, m.Mountpoint)
	}
	return roots, err
}

func (w *Watch) mounts() (leaks []string, err error) {
	mounts, err := mountinfo.GetMounts(nil)
	for _, m := range mounts {
		if strings.HasPrefix(m.Mountpoint, w.stateDir+"/") && m.Mountpoint != w.stateDir+"/sandboxes" { // which a test may mount
			leaks = append(leaks, "mount "+m.Mountpoint)
		}
	}
	return leaks, err
}

func (w *Watch) loopDevices() (leaks []string, err error) {
	files, err := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, file := range files {
		data, _ := os.ReadFile(file) // empty if it has just been detached
		// Once the mount namespace that opened a file is gone, the path starts at
		// the root of the file's filesystem.
		path := strings.TrimSpace(string(data))
		_, inSandboxes, _ := strings.Cut(path, "/sandboxes/")
		id, _, _ := strings.Cut(inSandboxes, "/")
		// Whose a layer is does not show. But whatever else keeps one keeps its disk too.
		spare := filepath.Base(filepath.Dir(path))
		if w.kept[spare] || id == "" && !w.ids[spare] && len(w.kept) > 0 && isReadOnly(file) {
			continue
		}
		if w.ids[id] || w.ids[spare] || strings.HasPrefix(path, w.stateDir+"/") {
			leaks = append(leaks, fmt.Sprintf("loop device %s on %s", strings.Split(file, "/")[3], path))
		}
	}
	return leaks, err
}

func isReadOnly(backingFile string) bool {
	flag, _ := os.ReadFile(filepath.Join(backingFile, "../../ro"))
	return string(flag) == "1\n"
}

// networkDevices needs no attribution: a sandbox's devices belong in its own
// namespaces, and nobody else is in this one.
func networkDevices() (leaks []string, err error) {
	devices, err := net.Interfaces()
	for _, d := range devices {
		if !ownDevices[d.Name] {
			leaks = append(leaks, "network device "+d.Name)
		}
	}
	return leaks, err
}
