// Package cgroup creates, limits, measures and removes control groups, in the
// same way on hosts with cgroups version 1, version 2 or both.
package cgroup

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Group is one cgroup, in each of the host's trees.
type Group struct {
	*hierarchy
	path string // relative to the root of each tree
}

// At names the group at a path, whether or not it exists.
func At(path string) (Group, error) {
	h, err := host()
	return Group{h, path}, err
}

// Child names a group inside g.
func (g Group) Child(name string) Group { return Group{g.hierarchy, path.Join(g.path, name)} }

func (g Group) parent() Group { return Group{g.hierarchy, path.Dir(g.path)} }

func (g Group) isRoot() bool { return g.path == "." }

func (g Group) in(tree string) string { return filepath.Join(tree, g.path) }

// dir returns the directory that holds a controller's files.
func (g Group) dir(controller string) string {
	if g.isV2() {
		return g.in(g.unified)
	}
	return g.in(g.v1[controller])
}

// Create makes the group and any missing ancestors.
func (g Group) Create() error {
	// The last sandbox to end removes the ancestors, perhaps during this call.
	var err error
	for range 100 {
		err = g.create()
		if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENODEV) {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("create cgroup %s: %w", g.path, err)
	}
	return nil
}

func (g Group) create() error {
	if g.isRoot() {
		return nil
	}
	err := g.createInParent()
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := g.parent().create(); err != nil {
		return err
	}
	return g.createInParent()
}

func (g Group) createInParent() error {
	if g.isV2() {
		if err := write(g.parent().in(g.unified), "cgroup.subtree_control", "+cpu +cpuset +memory +pids"); err != nil {
			return fmt.Errorf("enable the cpu, cpuset, memory and pids controllers: %w", err)
		}
	}
	for _, tree := range g.trees() {
		if err := os.Mkdir(g.in(tree), 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	if g.isV2() {
		return nil
	}
	return g.copyParentCPUSet()
}

// copyParentCPUSet gives a version 1 group its parent's CPUs and memory nodes. No
// process can join a group that has none.
func (g Group) copyParentCPUSet() error {
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		if own, err := readString(g.dir("cpuset"), name); err != nil {
			return err
		} else if own != "" {
			continue
		}
		value, err := readString(g.parent().dir("cpuset"), name)
		if err != nil {
			return err
		}
		if value == "" {
			return fmt.Errorf("the parent has no %s yet: %w", name, fs.ErrNotExist)
		}
		if err := write(g.dir("cpuset"), name, value); err != nil {
			return err
		}
		if err := write(g.dir("cpuset"), "cgroup.clone_children", "1"); err != nil { // so its descendants need no copy
			return err
		}
	}
	return nil
}

// Open returns the group's version 2 directory, for eBPF and for clone3.
func (g Group) Open() (*os.File, error) { return os.Open(g.in(g.unified)) }

// ID returns the number by which eBPF programs know the group.
func (g Group) ID() (uint64, error) {
	info, err := os.Stat(g.in(g.unified))
	if err != nil {
		return 0, err
	}
	return info.Sys().(*syscall.Stat_t).Ino, nil
}

// EnterThread moves the calling thread, which must be locked, into the group's
// version 1 trees. A child that it then starts with CgroupFD starts in the group in
// every tree. Moving a process instead would wait out an RCU grace period.
func (g Group) EnterThread() error {
	for _, tree := range g.v1Trees() {
		if err := write(g.in(tree), "tasks", "0"); err != nil {
			return fmt.Errorf("enter cgroup: %w", err)
		}
	}
	return nil
}

// OpenJoinFiles opens the files through which a thread that is about to call execve can
// enter the group, by writing "0" to each. That needs no privilege. The last is of version 2.
func (g Group) OpenJoinFiles() ([]*os.File, error) {
	var files []*os.File
	for _, tree := range g.trees() {
		name := "tasks"
		if tree == g.unified {
			name = "cgroup.procs"
		}
		file, err := os.OpenFile(filepath.Join(g.in(tree), name), os.O_WRONLY, 0)
		if err != nil {
			for _, opened := range files {
				_ = opened.Close()
			}
			return nil, err
		}
		files = append(files, file)
	}
	return files, nil
}

// Kill sends SIGKILL to every process in and below the group, if it exists.
func (g Group) Kill() error {
	return ignoreMissing(write(g.in(g.unified), "cgroup.kill", "1"))
}

// Remove kills what is in and below the group, waits for that to die, and removes
// the group with any ancestors that it leaves empty. It can be repeated.
func (g Group) Remove(ctx context.Context) error {
	for delay := time.Millisecond; ; delay = min(2*delay, 100*time.Millisecond) {
		err := g.Kill()
		children := g.children()
		if !g.awaitEmpty(20 * time.Millisecond) { // a throttled process is slow to die
			for _, group := range append(children, g) {
				_ = group.LimitCPU(0)
			}
		}
		for _, tree := range g.trees() {
			for _, child := range children {
				_ = syscall.Rmdir(child.in(tree)) // this only saves removeTree a listing
			}
			err = errors.Join(err, removeTree(g.in(tree)))
		}
		if err == nil {
			break
		}
		if !errors.Is(err, syscall.EBUSY) || ctx.Err() != nil {
			return fmt.Errorf("remove cgroup: %w", err)
		}
		time.Sleep(delay)
	}
	for p := g.parent(); !p.isRoot(); p = p.parent() {
		for _, tree := range g.trees() {
			_ = syscall.Rmdir(p.in(tree)) // refused while it is in use
		}
	}
	return nil
}

func (g Group) children() (children []Group) {
	entries, _ := os.ReadDir(g.in(g.unified)) // it may have gone
	for _, entry := range entries {
		if entry.IsDir() {
			children = append(children, g.Child(entry.Name()))
		}
	}
	return children
}

// awaitEmpty reports whether the last process in and below the group has gone within a time.
func (g Group) awaitEmpty(limit time.Duration) bool {
	deadline := time.Now().Add(limit)
	err := withFile(g.in(g.unified), "cgroup.events", unix.O_RDONLY, "watch", func(fd int) error {
		for events := make([]byte, 128); ; {
			n, err := unix.Pread(fd, events, 0)
			if err != nil || bytes.Contains(events[:n], []byte("populated 0")) {
				return err
			}
			left := unix.NsecToTimespec(int64(max(time.Until(deadline), 0)))
			changes, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLPRI}}, &left, nil)
			if changes <= 0 {
				return cmp.Or(err, os.ErrDeadlineExceeded)
			}
		}
	})
	return ignoreMissing(err) == nil
}

func removeTree(dir string) error {
	if ignoreMissing(syscall.Rmdir(dir)) == nil {
		return nil // listing its many files would take longer
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return ignoreMissing(err)
	}
	for _, entry := range entries {
		if entry.IsDir() {
			if err := removeTree(filepath.Join(dir, entry.Name())); err != nil {
				return err
			}
		}
	}
	if err := ignoreMissing(syscall.Rmdir(dir)); err != nil {
		return &fs.PathError{Op: "rmdir", Path: dir, Err: err}
	}
	return nil
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
