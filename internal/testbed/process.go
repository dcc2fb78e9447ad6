package testbed

import (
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
