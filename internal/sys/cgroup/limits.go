package cgroup

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"
)

const (
	cpuPeriod = 100 * time.Millisecond // the kernel's default
	minQuota  = time.Millisecond       // and its least
)

// LimitCPU caps the group at a number of cores' worth of time. Zero lifts the cap.
func (g Group) LimitCPU(cores float64) error {
	period := strconv.FormatInt(cpuPeriod.Microseconds(), 10)
	quota := strconv.FormatInt(max(time.Duration(cores*float64(cpuPeriod)), minQuota).Microseconds(), 10)
	dir := g.dir("cpu")
	switch {
	case g.isV2() && cores == 0:
		return write(dir, "cpu.max", "max")
	case g.isV2():
		return write(dir, "cpu.max", quota+" "+period)
	case cores == 0:
		quota = "-1"
	}
	// Each write has the kernel check every cgroup of the host.
	if current, err := readString(dir, "cpu.cfs_quota_us"); err != nil || current == quota {
		return err
	}
	return write(dir, "cpu.cfs_quota_us", quota)
}

// ShareCPU sets the group's weight among its siblings, which counts while they compete.
// One core has the kernel's default weight.
func (g Group) ShareCPU(cores float64) error {
	if g.isV2() {
		return write(g.dir("cpu"), "cpu.weight", strconv.Itoa(min(max(int(cores*100), 1), 10_000)))
	}
	return write(g.dir("cpu"), "cpu.shares", strconv.Itoa(min(max(int(cores*1024), 2), 1<<18)))
}

// Pin confines the group to a list of CPUs such as "0,2-3". The group must
// have no children yet.
func (g Group) Pin(cpus string) error { return write(g.dir("cpuset"), "cpuset.cpus", cpus) }

// CPUs returns the list that the group is pinned to, which may be empty.
func (g Group) CPUs() (string, error) { return readString(g.dir("cpuset"), "cpuset.cpus") }

// LimitMemory caps the group's memory, and denies it swap.
func (g Group) LimitMemory(bytes int64) error {
	dir, limit := g.dir("memory"), strconv.FormatInt(bytes, 10)
	// The swap files are missing where the kernel does not account for swap.
	if g.isV2() {
		return errors.Join(write(dir, "memory.max", limit), ignoreMissing(write(dir, "memory.swap.max", "0")))
	}
	// The limit with swap may not be below the one without, so it is lowered second.
	if err := write(dir, "memory.limit_in_bytes", limit); err != nil {
		return err
	}
	return errors.Join(ignoreMissing(write(dir, "memory.memsw.limit_in_bytes", limit)), write(dir, "memory.swappiness", "0"))
}

// RaiseMemory replaces the cap of [Group.LimitMemory] with a higher one.
func (g Group) RaiseMemory(bytes int64) error {
	// In version 1 the limit with swap, which may not be the lower, has to rise first.
	if err := ignoreMissing(write(g.dir("memory"), "memory.memsw.limit_in_bytes", strconv.FormatInt(bytes, 10))); err != nil {
		return err
	}
	return g.LimitMemory(bytes)
}

// LimitPids caps the number of processes and threads in the group.
func (g Group) LimitPids(n int) error { return write(g.dir("pids"), "pids.max", strconv.Itoa(n)) }

// Freeze stops every process in and below the group, and waits until they have
// stopped. They can still be killed. If it fails, the group is left running.
func (g Group) Freeze(ctx context.Context) error {
	dir := g.in(g.unified)
	r := reader{g.StartFreeze()}
	for delay := time.Millisecond; r.field(dir, "cgroup.events", "frozen") == 0; delay = min(2*delay, 50*time.Millisecond) {
		if err := errors.Join(r.err, context.Cause(ctx)); err != nil {
			return errors.Join(fmt.Errorf("freeze: %w", err), g.Thaw())
		}
		time.Sleep(delay)
	}
	return nil
}

// StartFreeze is Freeze without the wait. It is for a group that holds a KVM VM: on kernels
// such as Linux 6.1, that group has a kernel thread that never freezes.
func (g Group) StartFreeze() error { return write(g.in(g.unified), "cgroup.freeze", "1") }

// Thaw undoes Freeze and StartFreeze.
func (g Group) Thaw() error { return write(g.in(g.unified), "cgroup.freeze", "0") }
