//go:build e2e && slow

package soak_test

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
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
)

// A baseline is what the node has while it is idle, with its caches filled.
type baseline struct {
	descriptors int // of the plugin
	files       []string
	diskUsed    int64 // without the templates' saved machines
	// templates has the name of each of the node's templates, by its directory.
	templates map[string]string
}

const (
	// spareDescriptors allows for those of the plugin's chores.
	spareDescriptors = 4
	// spareDisk allows for directories, which do not shrink.
	spareDisk = 1 << 20
)

func (w *world) baseline(t *testing.T) (b baseline) {
	t.Helper()
	must(t, w.watch.Check(t.Context()))
	w.collect(t)
	must(t, testbed.Await(t.Context(), time.Minute, func() (err error) {
		if left, _ := os.ReadDir(filepath.Join(w.Nomad.StateDir, "records")); len(left) > 0 {
			return fmt.Errorf("%d records have outlived their allocations", len(left))
		}
		b, err = w.measure()
		return err
	}))
	return b
}

func (w *world) measure() (b baseline, err error) {
	if err := w.Nomad.EndSpares(context.Background()); err != nil {
		return b, err
	}
	plugin, err := w.Nomad.PluginPID()
	if err != nil {
		return b, err
	}
	fds, fdErr := os.ReadDir(fmt.Sprintf("/proc/%d/fd", plugin))
	b.templates, err = w.templates()
	if err != nil {
		return b, err
	}
	var saved int64
	walkErr := filepath.WalkDir(w.Nomad.StateDir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() && filepath.Dir(path) == w.Nomad.StateDir { // the top ones are made on first use
			return err
		}
		// A VMM that is killed while it restores a template has the template made again,
		// in another directory and to another size. So templates are compared by name.
		for dir, name := range b.templates {
			if strings.HasPrefix(path, dir+"/machine/") {
				var stat syscall.Stat_t
				if err := syscall.Lstat(path, &stat); err != nil {
					return fmt.Errorf("stat %s: %w", path, err)
				}
				saved += stat.Blocks * 512
			}
			path = strings.Replace(path, dir, name, 1)
		}
		b.files = append(b.files, path)
		return nil
	})
	var disk syscall.Statfs_t
	err = errors.Join(fdErr, walkErr, syscall.Statfs(w.Nomad.StateDir, &disk))
	b.descriptors, b.diskUsed = len(fds), int64(disk.Blocks-disk.Bfree)*disk.Bsize-saved
	return b, err
}

// templates returns the name of each of the node's templates, by its directory.
func (w *world) templates() (map[string]string, error) {
	store := filepath.Join(w.Nomad.StateDir, "snapshots")
	links, err := filepath.Glob(filepath.Join(store, "names", snapshot.Node, string(snapshot.Boot)+"*"))
	if err != nil {
		return nil, err
	}
	names := map[string]string{}
	for _, link := range links {
		id, err := os.Readlink(link)
		if err != nil {
			return nil, err
		}
		names[filepath.Join(store, "data", id)] = "template " + filepath.Base(link)
	}
	return names, nil
}

// collect has Nomad forget the dead tasks, as it would in time.
func (w *world) collect(t *testing.T) {
	t.Helper()
	must(t, testbed.Await(t.Context(), 2*time.Minute, func() error {
		err := w.server.System().GarbageCollect()
		time.Sleep(time.Second)
		if left, _ := os.ReadDir(filepath.Join(w.Nomad.DataDir, "alloc")); len(left) > 0 {
			return errors.Join(fmt.Errorf("Nomad still has %d allocations, such as %s", len(left), left[0].Name()), err)
		}
		return err
	}))
}

// checkIdle wants nothing left of a wave's sandboxes. Nomad does not ask a plugin that
// has died a second time, so what it failed to destroy stays until the driver's sweep.
func (w *world) checkIdle(t *testing.T, base baseline) {
	t.Helper()
	eventually(t, time.Minute, func() error { return w.watch.Check(t.Context()) })
	eventually(t, 10*time.Second, func() error {
		now, err := w.measure()
		if now.descriptors > base.descriptors+spareDescriptors {
			return fmt.Errorf("the plugin has %d descriptors, and had %d", now.descriptors, base.descriptors)
		}
		return err
	})
}

// checkEnd holds the node, Vault and the servers to what they were before the tasks.
func (w *world) checkEnd(t *testing.T, base baseline, tasks []*task) {
	t.Helper()
	eventually(t, 2*time.Minute, func() error {
		now, err := w.measure()
		added := slices.DeleteFunc(now.files, func(path string) bool { return slices.Contains(base.files, path) })
		if len(added) > 0 || now.diskUsed > base.diskUsed+spareDisk {
			return fmt.Errorf("the state disk has grown by %d bytes and %d files: %q", now.diskUsed-base.diskUsed, len(added), added[:min(len(added), 20)])
		}
		return err
	})
	templates, err := w.templates()
	must(t, err)
	for dir, name := range templates {
		if base.templates[dir] == "" {
			t.Log(name, "was made again")
		}
	}
	eventually(t, 10*time.Second, w.checkProcesses)
	for _, path := range []string{w.Nomad.StateDir, filepath.Join(w.Nomad.Dir, "client.log"), filepath.Join(w.Nomad.Dir, "server"), filepath.Join(w.Nomad.DataDir, "client")} {
		if err := w.search(path); err != nil {
			t.Error(err)
		}
	}
	if n := w.forbidden.Connections() - 1; n != 0 {
		t.Errorf("the forbidden host had %d connections from tasks", n)
	}

	// A token is left to expire if Vault cannot be reached, or if its supervisor is killed
	// before it has the reply to its login.
	excused := 0
	for _, k := range tasks {
		if k.kind.name == "credential" && w.suffered(k, killSupervisor, sealVault) {
			excused++
		}
		if seen := w.testify(k.name); seen.to != k.seen.to {
			t.Errorf("it was heard from again after its end\n%s", k)
		}
	}
	tokens, err := w.Vault.Logins(t.Context())
	if err != nil || tokens > excused {
		t.Errorf("Vault has %d tokens, and only %d tasks may have left one: %v", tokens, excused, err)
	}
}

// checkProcesses wants the plugin to be the only process of Paddock's in the testbed's network.
func (w *world) checkProcesses() error {
	ours, err := os.Readlink("/proc/self/ns/net")
	all, listErr := testbed.Processes()
	all = slices.DeleteFunc(all, func(p testbed.Process) bool {
		network, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", p.PID))
		program, _, _ := strings.Cut(p.Command, " ")
		return network != ours || p.PID == os.Getpid() || slices.Contains([]string{"nomad", "vault"}, filepath.Base(program))
	})
	if len(all) != 1 {
		return fmt.Errorf("besides Nomad's and Vault's, the processes are %v", all)
	}
	return errors.Join(err, listErr)
}

func eventually(t *testing.T, patience time.Duration, try func() error) {
	t.Helper()
	// The wait can be long, so its cause is shown every half minute.
	shown := time.Now()
	err := testbed.Await(t.Context(), patience, func() error {
		err := try()
		if err != nil && time.Since(shown) > 30*time.Second {
			shown = time.Now()
			t.Log("still waiting:", err)
		}
		return err
	})
	if err != nil {
		t.Error(err)
	}
}
