package testbed

import (
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/cilium/ebpf"
)

// ebpfObjects finds Paddock's programs and maps that are newer than the watch
// and have no owner. They carry no sandbox ID, but a live sandbox holds its own
// through descriptors; what a process holds ends with it, and a process that
// stays is a leak already. What remains is pinned, or attached for good.
func (w *Watch) ebpfObjects() (leaks []string, err error) {
	held := heldObjects()
	for id := range idsAfter(0, ebpf.ProgramGetNextID) {
		info, err := describe(id, ebpf.NewProgramFromID)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("inspect eBPF program %d: %w", id, err)
		}
		if held[fmt.Sprint("prog", id)] {
			used, _ := info.MapIDs()
			for _, id := range used {
				held[fmt.Sprint("map", id)] = true
			}
		} else if id > w.lastProgram && belongsToASandbox(info.Name) {
			leaks = append(leaks, fmt.Sprintf("eBPF program %s (%d)", info.Name, id))
		}
	}
	for id := range idsAfter(w.lastMap, ebpf.MapGetNextID) {
		info, err := describe(id, ebpf.NewMapFromID)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("inspect eBPF map %d: %w", id, err)
		}
		if !held[fmt.Sprint("map", id)] && belongsToASandbox(info.Name) {
			leaks = append(leaks, fmt.Sprintf("eBPF map %s (%d)", info.Name, id))
		}
	}
	return leaks, nil
}

// keptForTheHost matches what stays loaded between sandboxes. Each test bed has its own copy,
// where the others cannot see it. What a sandbox adds to these maps has other names.
var keptForTheHost = regexp.MustCompile(`^paddock_(conn[46]|send[46]|socket|trip|exec|exit|sift|count|tallies|rings|links|drafts|permits|owners)$`)

func belongsToASandbox(name string) bool {
	return strings.HasPrefix(name, "paddock") && !keptForTheHost.MatchString(name)
}

// idsAfter yields the IDs of one kind of eBPF object, in rising order.
func idsAfter[ID ~uint32](start ID, next func(ID) (ID, error)) iter.Seq[ID] {
	return func(yield func(ID) bool) {
		for id, err := next(start); err == nil && yield(id); {
			id, err = next(id)
		}
	}
}

func lastID[ID ~uint32](next func(ID) (ID, error)) (last ID) {
	for id := range idsAfter(0, next) {
		last = id
	}
	return last
}

type ebpfObject[Info any] interface {
	Info() (Info, error)
	Close() error
}

func describe[ID, Info any, Object ebpfObject[Info]](id ID, open func(ID) (Object, error)) (info Info, err error) {
	object, err := open(id)
	if err != nil {
		return info, err
	}
	defer object.Close()
	return object.Info()
}

// objectID matches what fdinfo says of a program, a map or a link to a program.
var objectID = regexp.MustCompile(`(?m)^(prog|map)_id:\s+(\d+)$`)

// heldObjects returns keys such as "prog12" and "map7" for the objects that any
// process has a descriptor of. Processes end meanwhile, so errors are expected.
func heldObjects() map[string]bool {
	held := map[string]bool{}
	fds, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	for _, fd := range fds {
		if target, _ := os.Readlink(fd); !strings.HasPrefix(target, "anon_inode:bpf") {
			continue
		}
		info, _ := os.ReadFile(strings.Replace(fd, "/fd/", "/fdinfo/", 1))
		for _, match := range objectID.FindAllStringSubmatch(string(info), -1) {
			held[match[1]+match[2]] = true
		}
	}
	return held
}
