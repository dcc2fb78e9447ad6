package main

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/kernel"
)

// The host and init talk gob over one virtio-serial port: a job goes in, and reports
// come out. With one stream the status cannot overtake the last of the output.

// job is what init is to run.
type job struct {
	Args, Env []string
	Dir       string
	Keep      []string // host paths that must stay visible, even under a scratch directory
	Merge     bool     // stdout and stderr are one file, so their order matters

	Filesystem string // of the machine's disk
	Systemd    bool   // the disk holds a root filesystem, whose own init is to start
}

// report is a message from init. The first is empty, and says that the lab is up.
type report struct {
	Stdout, Stderr []byte
	Done           bool
	Status         int
}

// newJob describes args as run from here, and finds the kernel for the lab. That is the
// kernel of root or, if root is empty, the one that the lab's guests boot too.
func newJob(args []string, root string) (job, kernel.Kernel, error) {
	k, err := kernel.Find(root)
	if err != nil {
		return job{}, k, err
	}
	self, err := os.Executable()
	if err != nil {
		return job{}, k, err
	}
	dir, err := os.Getwd()
	if err != nil {
		return job{}, k, err
	}
	vmm, err := cloudHypervisor()
	if err != nil {
		return job{}, k, err
	}
	bin := filepath.Dir(self)
	paddock := cmp.Or(os.Getenv("PADDOCK_BIN"), filepath.Join(bin, "paddock"))

	// Later entries win: first defaults, then the caller's, then what was resolved here.
	env := []string{"HOME=/root", "PADDOCK_TEST_SLOWDOWN=10"}
	if vmm != "" {
		env = append(env, "PADDOCK_TEST_ISOLATIONS=cloud-hypervisor,namespace")
	}
	env = append(env, slices.DeleteFunc(os.Environ(), func(v string) bool {
		name, _, _ := strings.Cut(v, "=")
		return !strings.HasPrefix(name, "PADDOCK_") && !slices.Contains([]string{"PATH", "TERM", "LANG", "CI"}, name)
	})...)
	env = append(env, "PADDOCK_BIN="+paddock, "PADDOCK_KERNEL="+k.Image)
	if vmm != "" {
		env = append(env, "PADDOCK_CLOUD_HYPERVISOR="+vmm)
	}

	j := job{
		Args: args, Env: env, Dir: dir, Merge: sameFile(os.Stdout, os.Stderr),
		Filesystem: cmp.Or(os.Getenv("PADDOCK_LAB_FILESYSTEM"), "ext4"), Systemd: root != "",
	}
	if j.Systemd {
		// Such a machine gets nothing of ours but the command and its directory.
		j.Env = append(j.Env, "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin")
		j.Env = slices.DeleteFunc(j.Env, func(v string) bool {
			return strings.HasPrefix(v, "PADDOCK_") && !strings.HasPrefix(v, "PADDOCK_TEST_") && !strings.HasPrefix(v, "PADDOCK_OFFLINE=")
		})
		j.Keep = existing([]string{dir, args[0]})
		return j, k, nil
	}
	j.Keep = existing(slices.Concat(
		[]string{filepath.Dir(bin), dir, paddock, k.Image, k.Modules, vmm, args[0], "/var/lib/dpkg"},
		filepath.SplitList(os.Getenv("PATH")),
	))
	return j, k, nil
}

// cloudHypervisor returns the path of that program, or "" once it has said that there is none.
func cloudHypervisor() (string, error) {
	named := os.Getenv("PADDOCK_CLOUD_HYPERVISOR")
	path, err := exec.LookPath(cmp.Or(named, "cloud-hypervisor"))
	switch {
	case err == nil:
		return filepath.Abs(path)
	case named != "":
		return "", fmt.Errorf("PADDOCK_CLOUD_HYPERVISOR: %w", err)
	}
	fmt.Fprintln(os.Stderr, "lab: cloud-hypervisor is not on PATH or in PADDOCK_CLOUD_HYPERVISOR, so its tests are skipped; `make setup` fetches it")
	return "", nil
}

// existing returns the absolute paths that exist, with the targets of those that are
// links, parents first.
func existing(paths []string) []string {
	var found []string
	for _, path := range paths {
		if target, err := filepath.EvalSymlinks(path); err == nil && filepath.IsAbs(path) {
			found = append(found, filepath.Clean(path), target)
		}
	}
	slices.Sort(found)
	return slices.Compact(found)
}

func sameFile(a, b *os.File) bool {
	infoA, errA := a.Stat()
	infoB, errB := b.Stat()
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
