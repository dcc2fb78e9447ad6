package testbed

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// A Process is one live process of the machine.
type Process struct {
	PID     int
	Command string // its arguments, joined by spaces
	Sandbox string // the ID of the sandbox whose cgroup it is in, if any
}

var sandboxCgroup = regexp.MustCompile(`:/paddock/([^/\n]+)`)

// Processes lists the machine's processes, without kernel threads and zombies.
func Processes() ([]Process, error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	var all []Process
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		args, _ := os.ReadFile(filepath.Join("/proc", entry.Name(), "cmdline"))
		if len(args) == 0 {
			continue
		}
		p := Process{PID: pid, Command: strings.TrimSpace(strings.ReplaceAll(string(args), "\x00", " "))}
		cgroups, _ := os.ReadFile(filepath.Join("/proc", entry.Name(), "cgroup"))
		if match := sandboxCgroup.FindSubmatch(cgroups); match != nil {
			p.Sandbox = string(match[1])
		}
		all = append(all, p)
	}
	return all, nil
}

// FindPart returns the process ID of the "supervisor", "gateway" or "machine" of a
// sandbox in a state directory.
func FindPart(stateDir, id, part string) (int, error) {
	all, err := Processes()
	if err != nil {
		return 0, err
	}
	for _, p := range all {
		if part == "supervisor" && strings.HasSuffix(p.Command, " supervise "+filepath.Join(stateDir, "sandboxes", id)) && isFirst(p.PID) {
			return p.PID, nil
		}
		// An agent shares its cgroup with the keeper.
		if p.Sandbox == id && !strings.HasSuffix(p.Command, " keep") {
			if cgroups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", p.PID)); bytes.Contains(cgroups, []byte(id+"/"+part+"\n")) {
				return p.PID, nil
			}
		}
	}
	return 0, fmt.Errorf("sandbox %s has no %s", id, part)
}

var firstInNamespace = regexp.MustCompile(`(?m)^NSpid:.*\t1$`)

// isFirst tells a supervisor from a child of it that has yet to start its own program.
func isFirst(pid int) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return firstInNamespace.Match(status)
}
