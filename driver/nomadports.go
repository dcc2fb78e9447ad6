package driver

import (
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// nomadPorts knows the TCP ports of the Nomad agent, which no sandbox may dial.
// Nomad does not tell a plugin its configuration, so they are read from /proc.
type nomadPorts struct {
	pid int

	mu sync.Mutex
	// seen only grows: a plugin can outlive its agent and serve the next.
	seen map[uint16]bool
}

// refresh adds the ports on which the agent listens now, if it is still alive.
func (p *nomadPorts) refresh() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.seen == nil {
		p.seen = map[uint16]bool{4646: true, 4647: true, 4648: true}
	}
	if os.Getppid() == p.pid {
		for _, port := range listeningPorts(p.pid) {
			p.seen[port] = true
		}
	}
}

// refreshedEndpoints calls refresh, and returns Nomad's usual ports and every port that the
// agent has been seen to listen on, each with the address that stands for all of the host's.
func (p *nomadPorts) refreshedEndpoints() []netip.AddrPort {
	p.refresh()
	p.mu.Lock()
	defer p.mu.Unlock()
	var all []netip.AddrPort
	for _, port := range slices.Sorted(maps.Keys(p.seen)) {
		all = append(all, netip.AddrPortFrom(netip.IPv4Unspecified(), port))
	}
	return all
}

// listeningPorts returns the ports on which a process accepts TCP connections.
func listeningPorts(pid int) (ports []uint16) {
	proc := fmt.Sprintf("/proc/%d/", pid)
	open := map[string]bool{}
	fds, _ := filepath.Glob(proc + "fd/*")
	for _, fd := range fds {
		if target, err := os.Readlink(fd); err == nil {
			open[target] = true
		}
	}
	for _, file := range []string{"net/tcp", "net/tcp6"} {
		table, _ := os.ReadFile(proc + file) // a host may lack IPv6
		for line := range strings.Lines(string(table)) {
			const local, state, inode, listening = 1, 3, 9, "0A"
			columns := strings.Fields(line)
			if len(columns) <= inode || columns[state] != listening || !open["socket:["+columns[inode]+"]"] {
				continue
			}
			_, hex, _ := strings.Cut(columns[local], ":")
			if port, err := strconv.ParseUint(hex, 16, 16); err == nil {
				ports = append(ports, uint16(port))
			}
		}
	}
	return ports
}
