package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// close stops the agents and removes what would outlive them: sandboxes, helper
// processes, mounts and cgroups. The directories are left to the caller.
func (n *Nomad) close() error {
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Scale(time.Minute))
	defer cancel()
	if n.client != nil {
		n.StopClient(syscall.SIGTERM)
	}
	if n.server != nil {
		n.server.stop(syscall.SIGTERM)
	}
	boxes, err := sandbox.Host{StateDir: n.StateDir}.List()
	errs := []error{err, n.killHelpers()}
	for _, box := range boxes {
		errs = append(errs, box.Destroy(ctx))
	}
	errs = append(errs, n.EndSpares(ctx))
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(n.DataDir))
	for _, m := range slices.Backward(mounts) {
		errs = append(errs, syscall.Unmount(m.Mountpoint, syscall.MNT_DETACH))
	}
	return errors.Join(append(errs, err, n.removeCgroups())...)
}

// EndSpares ends the idle spares of a node on which nothing is starting, and sweeps away those that were killed.
func (n *Nomad) EndSpares(ctx context.Context) error {
	return testbed.Await(ctx, time.Minute, func() error {
		spares, err := testbed.Spares(n.StateDir)
		for _, pid := range spares {
			_ = syscall.Kill(pid, syscall.SIGTERM) // it may have ended already
		}
		left, _ := os.ReadDir(filepath.Join(n.StateDir, "spares"))
		if len(left)+len(spares) == 0 {
			return err
		}
		_, err = sandbox.Host{StateDir: n.StateDir}.Sweep(ctx)
		return errors.Join(fmt.Errorf("%d spares are left", max(len(left), len(spares))), err)
	})
}

// killHelpers ends the log collectors and the plugin, which are made to outlive
// an agent. Those in the testbed's network can only be its agent's.
func (n *Nomad) killHelpers() error {
	if n.machine != nil {
		return n.machine.Kill()
	}
	ours, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		return err
	}
	all, err := testbed.Processes()
	for _, p := range all {
		network, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", p.PID))
		if network == ours && (p.Command == n.plugin() || strings.HasSuffix(p.Command, "nomad logmon")) {
			_ = syscall.Kill(p.PID, syscall.SIGKILL) // it may have ended already
		}
	}
	return err
}

// missingCgroups returns the places where Nomad may make a cgroup and none is yet.
func missingCgroups() []string {
	candidates := []string{"/sys/fs/cgroup/nomad.slice"}
	for _, controller := range []string{"cpu", "cpuset", "freezer", "memory"} {
		candidates = append(candidates, filepath.Join("/sys/fs/cgroup", controller, "nomad"))
	}
	return slices.DeleteFunc(candidates, func(dir string) bool {
		_, err := os.Stat(dir)
		return err == nil
	})
}

// removeCgroups removes the cgroups that came with the agent, unless another
// agent has started since: all of a machine's agents share them.
func (n *Nomad) removeCgroups() error {
	all, err := testbed.Processes()
	isAgent := func(p testbed.Process) bool { return strings.Contains(p.Command, "nomad agent ") }
	if err != nil || slices.ContainsFunc(all, isAgent) {
		return err
	}
	var errs []error
	for _, dir := range n.newCgroups {
		errs = append(errs, RemoveCgroup(dir))
	}
	return errors.Join(errs...)
}

// RemoveCgroup removes an empty cgroup with those below it, if it exists.
func RemoveCgroup(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if entry.IsDir() {
			err = errors.Join(err, RemoveCgroup(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(err, os.Remove(dir))
}
