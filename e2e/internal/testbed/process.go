package testbed

import (
	"bytes"
	"cmp"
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
	Cgroup  string // the name of the sandbox's or spare's cgroup that it is in, if any
	Sandbox string // the ID of that sandbox, or the name of that spare while it is idle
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
		p := Process{PID: pid, Command: commandOf(pid)}
		if p.Command == "" {
			continue
		}
		cgroups, _ := os.ReadFile(filepath.Join("/proc", entry.Name(), "cgroup"))
		if match := sandboxCgroup.FindSubmatch(cgroups); match != nil {
			p.Cgroup, p.Sandbox = string(match[1]), string(match[1])
		}
		if strings.HasPrefix(p.Cgroup, "spare-") {
			p.Sandbox = cmp.Or(supervisedAbove(pid), p.Cgroup)
		}
		all = append(all, p)
	}
	return all, nil
}

func commandOf(pid int) string {
	args, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return strings.TrimSpace(strings.ReplaceAll(string(args), "\x00", " "))
}

var parentLine = regexp.MustCompile(`(?m)^PPid:\t(\d+)$`)

// parentOf returns zero if the process has gone.
func parentOf(pid int) (parent int) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if match := parentLine.FindSubmatch(status); match != nil {
		parent, _ = strconv.Atoi(string(match[1]))
	}
	return parent
}

// supervisedAbove returns the name of the directory that the supervisor of a process shows, or "".
func supervisedAbove(pid int) string {
	for pid = parentOf(pid); pid != 0; pid = parentOf(pid) {
		if _, dir, found := strings.Cut(commandOf(pid), " supervise /"); found {
			return filepath.Base(dir)
		}
	}
	return ""
}

// Spares returns the process IDs of a state directory's idle spares, by their names.
func Spares(stateDir string) (map[string]int, error) {
	all, err := Processes()
	spares := map[string]int{}
	for _, p := range all {
		if _, name, found := strings.Cut(p.Command, " supervise "+stateDir+"/spares/"); found && isFirst(p.PID) && p.Cgroup == "" {
			spares[name] = p.PID
		}
	}
	return spares, err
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
			if cgroups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", p.PID)); bytes.Contains(cgroups, []byte(p.Cgroup+"/"+part+"\n")) {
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
