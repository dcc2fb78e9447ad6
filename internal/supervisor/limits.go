package supervisor

import (
	"fmt"
	"runtime"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Each of these watchers returns once the outcome is decided.

// watchClock holds a sandbox to its timeout while its clock runs, and to its limit on a
// pause while the clock is stopped.
func watchClock(l *lifecycle, limits plan.Limits) {
	deadline := time.Now().Add(limits.Timeout)
	for !l.state.hasOutcome() {
		left := time.Until(l.clock.postpone(deadline))
		length, isStopped := l.clock.stoppedFor()
		if isStopped {
			left = limits.Paused - length
		}
		if isStopped && l.quarantine.isOn() { // whose release changes the clock
			left = plan.NoTimeout
		}
		switch {
		case left > 0:
			select {
			case <-time.After(left):
			case <-l.clock.changed:
			case <-l.state.untilOutcome.Done():
			}
		case isStopped:
			l.endLongPause(limits.Paused)
		default:
			l.state.end(atLimit("timeout", record.Timeout, exitTimeLimit, fmt.Sprintf("the command ran for its whole timeout of %s", limits.Timeout)))
		}
	}
}

// watchCPUTime does not count the time that the sandbox used before its command started.
func watchCPUTime(state *stateMachine, r resources, before, limit time.Duration) {
	const precision = 20 * time.Millisecond
	if limit == 0 {
		return
	}
	left := limit
	for {
		// Look again at the earliest moment that the time could be used up.
		elapsed := state.sleep(max(left/time.Duration(runtime.NumCPU()), precision))
		if !elapsed {
			return
		}
		stats, err := r.Stats()
		if err != nil {
			state.end(lost("CPU time cannot be measured: %v", err))
			return
		}
		left = before + limit - stats.CPU
		if left <= 0 {
			state.end(atLimit("cpu_time", record.CPUTime, exitTimeLimit, fmt.Sprintf("the command used its whole cpu_time of %s", limit)))
		}
	}
}

// watchThrottling tells of the first stretch for most of which the sandbox was held back by its cap.
func watchThrottling(state *stateMachine, r resources, limits plan.Limits, notify func(string)) {
	const stretch = 5 * time.Second
	advice := "ask for more CPU in resources, or have the operator raise burst_cpus"
	if limits.BurstCPUs == 0 {
		advice = "ask for more CPU in resources"
	}
	last, _ := r.Stats() // an unreadable count only delays a hint
	for state.sleep(stretch) {
		now, err := r.Stats()
		if err != nil {
			continue
		}
		if now.Throttled-last.Throttled > stretch/2 {
			notify(fmt.Sprintf("the task is heavily throttled by its CPU limit of %.3g cores; %s", limits.MaxCPUs(), advice))
			return
		}
		last = now
	}
}

func watchOverflow(state *stateMachine, log *record.Log) {
	select {
	case <-log.Overflowed():
		state.end(atLimit("audit", record.Killed, exitKilled, `audit events were lost, and the profile's audit.overflow is "stop"`))
	case <-state.untilOutcome.Done():
	}
}

// announceAuditLoss tells of the first lost event. It is for a task with no timeout, whose
// result would say so too late.
func announceAuditLoss(state *stateMachine, log *record.Log, notify func(string)) {
	select {
	case <-log.Overflowed():
		notify("the audit log has begun to lose events, which it still counts; a restart of the task begins a new log")
	case <-state.untilOutcome.Done():
	}
}

// sampleUsage logs what the sandbox has consumed so far. The result has the last figures.
func sampleUsage(state *stateMachine, log *record.Log, measure func() (summary.Usage, error)) {
	var (
		began = time.Now()
		last  summary.Usage
		wait  time.Duration
	)
	for {
		usage, err := measure()
		if err == nil {
			log.Add(record.Event{Type: record.TypeUsage, Source: record.Host, Usage: &usage})
		}
		wait = max(sampleAfter(time.Since(began)), idleSampleAfter(wait, usage.CPU-last.CPU))
		last = usage
		elapsed := state.sleep(wait)
		if !elapsed {
			return
		}
	}
}

// idleSampleAfter is the least wait for the next sample, given the last wait and the CPU time that
// was used in it. Little changes in an idle sandbox, and a node may have thousands.
func idleSampleAfter(waited, used time.Duration) time.Duration {
	const idleShare, longest = 50, 5 * time.Second
	if used > waited/idleShare {
		return 0
	}
	return min(2*waited, longest)
}

// sampleAfter is the wait for the next sample of a run of some age. As it grows
// with the age, an hour takes 250 samples, a year 620, and no run more than 850.
func sampleAfter(age time.Duration) time.Duration { return max(500*time.Millisecond, age/40) }
