package ebpf

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math"
	"os"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
)

// A program on a system-call tracepoint runs for every call of the machine, so the
// audits of a host share one set of probes for each level and build. Nothing is
// pinned: each audit holds descriptors, and the last to end takes the probes with it.
//
// They find one another through the registry, a file that lists the IDs of probes.
// Its first byte is locked while it is in use. An audit also locks the byte at its
// cgroup's ID for as long as it lives, which tells a sweep what to leave alone.
const registryPath = "/run/paddock.audit"

const (
	hostBTF = "/sys/kernel/btf/vmlinux"
	// typesPath holds a probeVersion, and then the types from hostBTF that it needs.
	typesPath = "/run/paddock.types"
)

type registry struct {
	file   *os.File
	probes map[string]probeIDs // by probeVersion
}

// AuditCgroup audits the processes of the version 2 cgroup with the given ID, which
// must not be able to create cgroups or pid namespaces.
func AuditCgroup(cgroup uint64, full bool) (*Audit, error) {
	r, err := openRegistry(os.O_CREATE)
	if err != nil {
		return nil, err
	}
	p, err := r.share(full)
	if err != nil {
		return nil, errors.Join(err, r.file.Close())
	}
	a := &Audit{probes: p, key: cgroup, release: r.file.Close, closeRing: func() error { return nil }}
	// Lock the cgroup's byte before unlocking the registry, or a sweep could run between.
	err = r.lock(cgroup, unix.F_WRLCK)
	if err == nil {
		err = r.lock(0, unix.F_UNLCK)
	}
	if err == nil {
		err = a.register()
	}
	if err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

// SweepAudits frees the rings of audits whose processes were killed. The shared probes
// would otherwise hold them for as long as any other audit runs.
func SweepAudits() error {
	r, err := openRegistry(0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer r.file.Close()
	for _, full := range []bool{false, true} {
		if p, openErr := r.probes[probeVersion(full)].open(full); openErr == nil {
			err = errors.Join(err, r.sweep(p))
			err = errors.Join(err, p.close())
		}
	}
	return err
}

// openRegistry returns the registry with its first byte locked.
func openRegistry(flags int) (*registry, error) {
	file, err := os.OpenFile(registryPath, os.O_RDWR|flags, 0o600)
	if err != nil {
		return nil, err
	}
	r := &registry{file: file}
	if err := r.lock(0, unix.F_WRLCK); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	// An unreadable list costs no more than a second set of probes.
	err = json.NewDecoder(io.NewSectionReader(file, 0, math.MaxInt64)).Decode(&r.probes)
	if err != nil || r.probes == nil {
		r.probes = map[string]probeIDs{}
	}
	return r, nil
}

// probeVersion names probes that can stand in for one another. IDs start again at boot.
func probeVersion(full bool) string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	hash := sha256.New()
	hash.Write(_AuditBytes)
	fmt.Fprint(hash, rules(), full, string(boot))
	return fmt.Sprintf("%.12x", hash.Sum(nil))
}

// share opens the host's probes, or attaches them if there are none.
func (r *registry) share(full bool) (*probes, error) {
	name := probeVersion(full)
	if p, err := r.probes[name].open(full); err == nil {
		return p, nil
	}
	p, err := attachProbes(full, false, hostTypes())
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(r.probes, func(_ string, ids probeIDs) bool {
		m, err := ebpf.NewMapFromID(ids.Tallies)
		_ = m.Close()
		return errors.Is(err, fs.ErrNotExist)
	})
	r.probes[name], err = p.ids()
	if err == nil {
		err = r.save()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("share the eBPF audit: %w", err), p.close())
	}
	return p, nil
}

// hostTypes returns the running kernel's [AuditTypes], or nil if they cannot be had.
// The caller holds the registry.
func hostTypes() []byte {
	name := []byte(probeVersion(false))
	kept, _ := os.ReadFile(typesPath)
	if types, ok := bytes.CutPrefix(kept, name); ok {
		return types
	}
	types, err := AuditTypes(hostBTF)
	if err == nil {
		_ = atomicfile.WriteFile(typesPath, append(name, types...), 0o600) // only a cache
	}
	return types
}

// save writes in place, since the locks are on this very file.
func (r *registry) save() error {
	text, err := json.Marshal(r.probes)
	if err != nil {
		return err
	}
	_, err = r.file.WriteAt(text, 0)
	return errors.Join(err, r.file.Truncate(int64(len(text))))
}

// sweep unregisters the cgroups whose bytes nobody has locked.
func (r *registry) sweep(p *probes) error {
	var abandoned []uint64
	var key uint64
	err := p.tallies.NextKey(nil, &key)
	for ; err == nil; err = p.tallies.NextKey(key, &key) {
		lock := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(key), Len: 1}
		if unix.FcntlFlock(r.file.Fd(), unix.F_OFD_GETLK, &lock) == nil && lock.Type == unix.F_UNLCK {
			abandoned = append(abandoned, key)
		}
	}
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		err = nil
	}
	for _, key := range abandoned {
		err = errors.Join(err, p.unregister(key))
	}
	return err
}

// lock waits to lock one byte, or unlocks it.
func (r *registry) lock(offset uint64, kind int16) error {
	for {
		err := unix.FcntlFlock(r.file.Fd(), unix.F_OFD_SETLKW, &unix.Flock_t{Type: kind, Start: int64(offset), Len: 1})
		if err == nil {
			return nil
		} else if !errors.Is(err, unix.EINTR) {
			return fmt.Errorf("lock %s: %w", registryPath, err)
		}
	}
}
