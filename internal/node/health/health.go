// Package health finds out which isolations a node may advertise: those under which it
// has run a sandbox on this boot, with this build, guest kernel and VMM.
package health

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/doctor"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/self"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The wait after a failed probe doubles from the first of these to the second.
const firstRetry, longestRetry = 20 * time.Second, 10 * time.Minute

// A Status is what is known of one isolation. With neither a version nor an error, its
// first probe is running or queued.
type Status struct {
	Isolation plan.Isolation
	// Version is that of the VMM or the host's kernel. It is set once a sandbox has run.
	Version string
	// Err gives the cause and the fix, if the isolation does not work.
	Err error
}

// Pending reports whether there is no verdict yet.
func (s Status) Pending() bool { return s.Version == "" && s.Err == nil }

// A Monitor probes isolations, one at a time, by running a sandbox under each. It keeps
// successes on disk and failures in memory. It is safe for concurrent use.
type Monitor struct {
	dir string // has a file for each isolation, with the key of its last success
	// inspect checks an isolation without starting anything. Its key covers all that a success depends on.
	inspect func(plan.Isolation) (version, key string, err error)
	try     func(context.Context, plan.Isolation) error
	ended   chan struct{}

	mu       sync.Mutex
	probing  bool
	failures map[probe]failure
}

type probe struct {
	isolation plan.Isolation
	key       string
}

type failure struct {
	err  error
	at   time.Time
	wait time.Duration
}

// NewMonitor touches nothing on the host, whose StateDir must be set. The monitor calls
// failed with the error of each probe that fails.
func NewMonitor(host sandbox.Host, failed func(plan.Isolation, error)) *Monitor {
	return &Monitor{
		dir:     filepath.Join(host.StateDir, "probes"),
		inspect: func(name plan.Isolation) (string, string, error) { return inspect(host, name) },
		try: func(ctx context.Context, name plan.Isolation) error {
			_, err := doctor.Probe(ctx, host, name)
			if err != nil && ctx.Err() == nil {
				failed(name, err)
			}
			return err
		},
		ended:    make(chan struct{}, 1),
		failures: map[probe]failure{},
	}
}

func inspect(host sandbox.Host, name plan.Isolation) (version, key string, err error) {
	version, err = node.IsolationVersion(host, name)
	if err != nil {
		return "", "", err
	}
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", "", fmt.Errorf("identify this boot: %w", err)
	}
	build, err := self.Identity()
	if err != nil {
		return "", "", fmt.Errorf("identify this build: %w", err)
	}
	tools, err := machine.Identity(name, host)
	if err != nil {
		return "", "", err
	}
	return version, fmt.Sprintf("%x", sha256.Sum256(fmt.Appendln(boot, build, version, tools, host.AlwaysBoot))), nil
}

// Check returns the status of each isolation without waiting for a sandbox. If a probe is
// due and none is running, it starts one, which ends early if ctx does.
func (m *Monitor) Check(ctx context.Context, isolations []plan.Isolation) []Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	statuses := make([]Status, len(isolations))
	var untried, retries []probe
	for i, name := range isolations {
		version, key, err := m.inspect(name)
		statuses[i] = Status{Isolation: name, Err: err}
		if err != nil {
			continue
		}
		p := probe{name, key}
		last, failed := m.failures[p]
		switch {
		case m.passed(p):
			statuses[i].Version = version
		case !failed:
			untried = append(untried, p)
		default:
			statuses[i].Err = last.err
			if time.Since(last.at) >= last.wait {
				retries = append(retries, p)
			}
		}
	}
	// Retries come last, or an isolation that hangs could keep the others waiting for ever.
	if due := slices.Concat(untried, retries); len(due) > 0 && !m.probing {
		m.probing = true
		go m.run(ctx, due[0])
	}
	return statuses
}

// Ended receives after a probe ends. Call Check then, for its result and to start the next.
func (m *Monitor) Ended() <-chan struct{} { return m.ended }

func (m *Monitor) run(ctx context.Context, p probe) {
	err := m.try(ctx, p.isolation)
	if err == nil {
		err = m.remember(p)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.probing = false
	if err != nil && ctx.Err() == nil {
		wait := min(max(firstRetry, 2*m.failures[p].wait), longestRetry)
		m.failures[p] = failure{err, time.Now(), wait}
	}
	select {
	case m.ended <- struct{}{}:
	default:
	}
}

func (m *Monitor) path(p probe) string { return filepath.Join(m.dir, string(p.isolation)) }

func (m *Monitor) passed(p probe) bool {
	key, err := os.ReadFile(m.path(p))
	return err == nil && string(key) == p.key
}

func (m *Monitor) remember(p probe) error {
	err := os.MkdirAll(m.dir, 0o700)
	if err == nil {
		err = atomicfile.WriteFile(m.path(p), []byte(p.key), 0o600)
	}
	if err != nil {
		return fmt.Errorf("record that a sandbox ran: %w", err)
	}
	return nil
}
