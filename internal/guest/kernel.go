package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// harmlessSysctls are prefixes of the settings that a VM's root may change. None has the kernel
// start a program, shows its addresses, or opens the agent to a debugger.
var harmlessSysctls = []string{
	"net/", "user/",
	"fs/aio-max-nr", "fs/epoll/", "fs/fanotify/", "fs/file-max", "fs/inotify/", "fs/lease", "fs/mount-max", "fs/mqueue/",
	"fs/nr_open", "fs/pipe-", "fs/protected_",
	"kernel/core_uses_pid", "kernel/domainname", "kernel/hostname", "kernel/keys/", "kernel/msg", "kernel/pty/",
	"kernel/randomize_va_space", "kernel/sem", "kernel/shm", "kernel/unprivileged_userns_clone",
	"vm/compact_memory", "vm/dirty_", "vm/drop_caches", "vm/mmap_rnd_", "vm/overcommit_", "vm/swappiness",
	"vm/unprivileged_userfaultfd", "vm/vfs_cache_pressure",
}

// boundedSysctls are harmless within their ranges. Outside them, the agent could be refused
// a thread or memory, and would crash with the last audit events.
var boundedSysctls = map[string]ebpf.SysctlRange{
	"kernel/pid_max":       {Min: 32768, Max: math.MaxInt32},
	"kernel/threads-max":   {Min: 32768, Max: math.MaxInt32},
	"vm/max_map_count":     {Min: 65530, Max: math.MaxInt32},
	"vm/overcommit_memory": {Max: 1},
}

// tuneKernel gives a VM the limits of a developer's machine. A kernel derives most of its
// own from the size of its memory.
func tuneKernel() error {
	const niceFrom20 = 40 // permits every priority short of real time, which could starve the agent
	for resource, limit := range map[int]unix.Rlimit{
		unix.RLIMIT_NOFILE:  {Cur: maxOpenFiles, Max: maxOpenFiles},
		unix.RLIMIT_NPROC:   {Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY},
		unix.RLIMIT_MEMLOCK: {Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY},
		unix.RLIMIT_NICE:    {Cur: niceFrom20, Max: niceFrom20},
	} {
		if err := unix.Setrlimit(resource, &limit); err != nil {
			return fmt.Errorf("raise resource limit %d: %w", resource, err)
		}
	}
	return setSysctls(map[string]string{
		"fs/file-max":                   "2147483647",
		"fs/epoll/max_user_watches":     "1048576",
		"fs/inotify/max_user_instances": "1024",
		"fs/inotify/max_user_watches":   "524288",
		"vm/max_map_count":              "1048576",
		"kernel/threads-max":            "131072",
		"kernel/perf_event_paranoid":    "2", // a process may profile itself, but not the kernel or the agent
	})
}

// setSysctls skips the settings that the kernel was built without.
func setSysctls(values map[string]string) error {
	for name, value := range values {
		if err := os.WriteFile("/proc/sys/"+name, []byte(value), 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// guardProc makes all of /proc safe to show to a VM's root, and reports whether it has. The kernel
// lets a nested sandbox mount a /proc only if no part of the present one is covered, so covers
// cannot do that job. They remain for a kernel that was built without lockdown.
func guardProc() (guarded bool, err error) {
	const dir = "/sys/kernel/security"
	if _, err := os.Stat(dir); err != nil {
		return false, nil //nolint:nilerr // the kernel has no securityfs
	}
	if err := mount.New("securityfs", "securityfs", dir, mount.DataOnly, ""); err != nil {
		return false, err
	}
	level, err := os.ReadFile(dir + "/lockdown")
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	// This closes /proc/bus/pci, through which a device could be made to write to any memory.
	if strings.Contains(string(level), "[none]") {
		err = os.WriteFile(dir+"/lockdown", []byte("integrity"), 0)
	}
	if err != nil {
		return false, fmt.Errorf("lock the kernel down: %w", err)
	}
	// The limit is on the agent too, which writes to the paths that callers name.
	root, err := os.Open(cgroupDir)
	if err != nil {
		return false, err
	}
	defer root.Close()
	permitted := maps.Clone(boundedSysctls)
	for _, prefix := range harmlessSysctls {
		permitted[prefix] = ebpf.SysctlRange{}
	}
	return true, ebpf.LimitSysctls(root, permitted)
}
