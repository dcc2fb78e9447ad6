package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
)

// readSizes returns, in MiB, the lines such as "Pss: 12 kB" of a file in /proc.
func readSizes(path string) (map[string]float64, error) {
	text, err := os.ReadFile(path)
	sizes := map[string]float64{}
	for line := range strings.Lines(string(text)) {
		var (
			name string
			kib  float64
		)
		if _, err := fmt.Sscanf(line, "%s %f kB", &name, &kib); err == nil {
			sizes[strings.TrimSuffix(name, ":")] = kib / 1024
		}
	}
	return sizes, err
}

// A usage is the whole host's memory, in MiB.
type usage struct {
	available float64
	used      float64 // all that is not free, caches included
	kernel    float64 // what is neither free, cached nor a process's
}

func readUsage() (usage, error) {
	m, err := readSizes("/proc/meminfo")
	used := m["MemTotal"] - m["MemFree"]
	return usage{m["MemAvailable"], used, used - m["Cached"] - m["Buffers"] - m["AnonPages"]}, err
}

// supervised returns the directory of the sandbox whose supervisor p is, if it is one.
func supervised(p testbed.Process) string {
	_, dir, _ := strings.Cut(p.Command, "paddock "+sandbox.SuperviseCommand+" ")
	return dir
}

// A breakdown is the memory of an average sandbox.
type breakdown struct {
	supervisor, gateway, machine, kernel series
	// private is the part of the supervisor and the gateway that does not shrink as more sandboxes share their programs.
	private series
}

func newBreakdown(machine string) breakdown {
	return breakdown{
		supervisor: series{name: "supervisor, PSS"}, gateway: series{name: "gateway, PSS"},
		machine: series{name: machine + ", PSS"}, kernel: series{name: "host kernel"},
	}
}

// add measures the bench's sandboxes, of which there are count.
func (d *breakdown) add(b *bench, count int, kernel float64) error {
	processes, err := testbed.Processes()
	if err != nil {
		return err
	}
	ours := map[string]bool{}
	for _, p := range processes {
		if dir := supervised(p); strings.HasPrefix(dir, b.host.StateDir) {
			ours[filepath.Base(dir)] = true
		}
	}
	if len(ours) != count {
		return fmt.Errorf("%d sandboxes are running, not %d", len(ours), count)
	}
	sums := map[*series]float64{&d.kernel: kernel}
	for _, p := range processes {
		part := &d.machine
		switch {
		case ours[filepath.Base(supervised(p))]:
			part = &d.supervisor
		case !ours[p.Sandbox]:
			continue
		case p.Command == string(embedded.Gateway):
			part = &d.gateway
		}
		sizes, err := readSizes(fmt.Sprintf("/proc/%d/smaps_rollup", p.PID))
		if err != nil {
			return err
		}
		sums[part] += sizes["Pss"]
		if part != &d.machine {
			sums[&d.private] += sizes["Private_Clean"] + sizes["Private_Dirty"]
		}
	}
	for _, part := range []*series{&d.supervisor, &d.gateway, &d.machine, &d.kernel, &d.private} {
		if _, found := sums[part]; !found {
			return fmt.Errorf("no process was found for %q", part.name)
		}
		part.samples = append(part.samples, sums[part]/float64(count))
	}
	return nil
}

func (d *breakdown) report(title string) {
	race{title: title, unit: "MiB"}.show(d.supervisor, d.gateway, d.machine, d.kernel)
	sum := d.supervisor.median() + d.gateway.median()
	fmt.Printf("  supervisor and gateway %.1f MiB, of which %.1f private%s\n", sum, d.private.median(), target{most: 8}.judge(sum, " MiB"))
}
