package cgroup

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// Stats are the totals of a group and those below it.
type Stats struct {
	CPU, UserCPU, SystemCPU, Throttled time.Duration
	Memory                             uint64
	// PeakMemory is zero on version 2 before Linux 5.19.
	PeakMemory uint64
}

// Stats measures the group.
func (g Group) Stats() (Stats, error) {
	var r reader
	// The version 2 tree accounts for CPU time even without its controller.
	unified := g.in(g.unified)
	s := Stats{
		CPU:       time.Duration(r.field(unified, "cpu.stat", "usage_usec")) * time.Microsecond,
		UserCPU:   time.Duration(r.field(unified, "cpu.stat", "user_usec")) * time.Microsecond,
		SystemCPU: time.Duration(r.field(unified, "cpu.stat", "system_usec")) * time.Microsecond,
	}
	if g.isV2() {
		s.Throttled = time.Duration(r.field(unified, "cpu.stat", "throttled_usec")) * time.Microsecond
		s.Memory = r.field(unified, "memory.current", "")
		s.PeakMemory = new(reader).field(unified, "memory.peak", "")
	} else {
		s.Throttled = time.Duration(r.field(g.dir("cpu"), "cpu.stat", "throttled_time"))
		s.Memory = r.field(g.dir("memory"), "memory.usage_in_bytes", "")
		s.PeakMemory = r.field(g.dir("memory"), "memory.max_usage_in_bytes", "")
	}
	return s, r.err
}

// Hits counts the times that a group's own processes ran into a limit.
type Hits struct {
	OOMKills     uint64 `json:"oom_kills"`
	RefusedForks uint64 `json:"refused_forks"`
}

// Since returns the hits that have come after earlier ones.
func (h Hits) Since(earlier Hits) Hits {
	return Hits{h.OOMKills - earlier.OOMKills, h.RefusedForks - earlier.RefusedForks}
}

// Hits returns the counts for a group that has no children.
func (g Group) Hits() (Hits, error) {
	events := "memory.oom_control"
	if g.isV2() {
		events = "memory.events"
	}
	var r reader
	hits := Hits{
		OOMKills:     r.field(g.dir("memory"), events, "oom_kill"),
		RefusedForks: r.field(g.dir("pids"), "pids.events", "max"),
	}
	return hits, r.err
}

// A reader reads numbers from control files, and keeps the first error.
type reader struct{ err error }

// field returns the number after key in a file of "key number" lines, or the
// file's only number if key is empty.
func (r *reader) field(dir, name, key string) uint64 {
	if r.err != nil {
		return 0
	}
	text, err := readString(dir, name)
	if err != nil {
		r.err = err
		return 0
	}
	for line := range strings.Lines(text) {
		if rest, ok := strings.CutPrefix(line, key); ok {
			if n, err := strconv.ParseUint(strings.TrimSpace(rest), 10, 64); err == nil {
				return n
			}
		}
	}
	r.err = fmt.Errorf("%s has no number for %q", filepath.Join(dir, name), key)
	return 0
}
