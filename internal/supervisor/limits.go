package supervisor

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
)

// helperPids is how many threads the gateway, and the VMM or agent, may each have.
const helperPids = 1024

// groups are a sandbox's cgroups. A socket answers to the programs of its
// creator's cgroup, so those who may dial different things are kept apart.
type groups struct {
	sandbox  cgroup.Group // holds the others, and the limits on CPU and memory
	gateway  cgroup.Group
	machine  cgroup.Group // the VMM, or the agent of a namespace sandbox
	workload cgroup.Group // under namespace isolation only
}

func newGroups(top cgroup.Group) groups {
	return groups{top, top.Child("gateway"), top.Child("machine"), top.Child("workload")}
}

func (s *supervisor) createGroups() error {
	g, limits := s.groups, s.Plan.Limits
	if err := g.sandbox.Create(); err != nil {
		return err
	}
	if s.CPUSet != "" {
		if err := g.sandbox.Pin(s.CPUSet); err != nil {
			return fmt.Errorf("pin to CPUs %s: %w", s.CPUSet, err)
		}
	}
	err := errors.Join(
		g.sandbox.LimitMemory(int64(limits.Memory)),
		g.gateway.Create(), g.gateway.LimitPids(helperPids),
		g.machine.Create(), g.machine.LimitPids(helperPids),
	)
	if err != nil || s.isVM() {
		return err
	}
	return errors.Join(
		g.workload.Create(),
		g.workload.LimitMemory(int64(limits.Memory-s.Plan.Isolation.MemoryOverhead(limits.Memory))),
		g.workload.LimitPids(limits.Pids),
	)
}

func (s *supervisor) usage() (summary.Usage, error) {
	stats, err := s.groups.sandbox.Stats()
	return summary.Usage{
		CPU: stats.CPU, UserCPU: stats.UserCPU, SystemCPU: stats.SystemCPU, ThrottledCPU: stats.Throttled,
		Memory: stats.Memory, PeakMemory: stats.PeakMemory,
		Output: min(s.output.total.Load(), int64(s.Plan.Limits.Output)),
	}, err
}

// sleep reports whether the sandbox is still running after d.
func (s *supervisor) sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-s.running.Done():
		return false
	}
}

func (s *supervisor) watchClock() {
	if limit := s.Plan.Limits.Timeout; s.sleep(limit) {
		s.end(&ending{record.Timeout, outOfTime, fmt.Sprintf("the command ran for its whole timeout of %s", limit), "timeout"})
	}
}

// watchCPUTime counts from the time that the sandbox had used when the command started.
func (s *supervisor) watchCPUTime(before time.Duration) {
	const precision = 20 * time.Millisecond
	limit := s.Plan.Limits.CPUTime
	if limit == 0 {
		return
	}
	// Look again at the earliest moment that the time could be used up.
	for left := limit; s.sleep(max(left/time.Duration(runtime.NumCPU()), precision)); {
		stats, err := s.groups.sandbox.Stats()
		if left = before + limit - stats.CPU; err != nil {
			s.end(lost("CPU time cannot be measured: %v", err))
		} else if left <= 0 {
			s.end(&ending{record.CPUTime, outOfTime, fmt.Sprintf("the command used its whole cpu_time of %s", limit), "cpu_time"})
		}
	}
}

// output counts the command's standard output and error against their limit.
type output struct {
	*supervisor
	total atomic.Int64
}

func (o *output) to(file *os.File) io.Writer { return outputWriter{o, file} }

// An outputWriter's errors are all endings.
type outputWriter struct {
	*output
	file *os.File
}

func (w outputWriter) Write(p []byte) (int, error) {
	w.activity.touch()
	limit := w.Plan.Limits.Output
	excess := max(0, w.total.Add(int64(len(p)))-int64(limit))
	n, err := w.file.Write(p[:max(0, int64(len(p))-excess)])
	switch {
	case excess > 0:
		return n, &ending{record.OutputLimit, byForce, fmt.Sprintf("the command wrote more than its output limit of %s", limit), "output"}
	case err == nil || w.Lifetime != sandbox.Attached: // a log collector that dies is restarted, and the task should go on
		return len(p), nil
	case errors.Is(err, syscall.EPIPE):
		return n, &ending{outcome: record.Killed, exit: process.Killed(int(syscall.SIGPIPE)), message: "the reader of " + w.file.Name() + " has gone"}
	}
	return n, lost("%v", err)
}
