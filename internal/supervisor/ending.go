package supervisor

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// An ending is a reason for a sandbox to end.
type ending struct {
	outcome record.Outcome
	exit    process.Exit
	message string
	limit   string // the name of the limit that caused it, if one did
}

func (e *ending) Error() string { return e.message }

var (
	byForce   = process.Killed(int(syscall.SIGKILL))
	outOfTime = process.Exit{Code: record.ExitTimeLimit}
	byFault   = process.Exit{Code: record.ExitFailure}
)

// end decides the sandbox's outcome, unless that has been done.
func (s *supervisor) end(e *ending) {
	if e.outcome == record.Killed {
		s.skipVerifier()
	}
	s.decide(e)
}

func killed(format string, args ...any) *ending {
	return &ending{outcome: record.Killed, exit: byForce, message: fmt.Sprintf(format, args...)}
}

func lost(format string, args ...any) *ending {
	return &ending{outcome: record.Lost, exit: byFault, message: fmt.Sprintf(format, args...)}
}

func startFailure(err error) *ending {
	if e, ok := errors.AsType[*ending](err); ok {
		return e
	}
	return &ending{outcome: record.StartFailed, exit: byFault, message: err.Error()}
}

func (s *supervisor) outOfMemory() *ending {
	return &ending{record.OOM, byForce, fmt.Sprintf("out of memory: the memory limit is %s", s.Plan.Limits.Memory), "memory"}
}

// death explains the end of one of the sandbox's own processes.
func (s *supervisor) death(what, epitaph string) *ending {
	if hits(s.groups.machine).OOMKills+hits(s.groups.gateway).OOMKills > 0 {
		e := s.outOfMemory()
		e.message += ", and the host killed the " + what
		return e
	}
	if !s.hasStarted() {
		return startFailure(fmt.Errorf("the %s ended during the start (%s)", what, epitaph))
	}
	return lost("the %s ended before the command did (%s)", what, epitaph)
}

func (s *supervisor) machineDeath(l *life) *ending {
	return s.death(s.machineName(), l.machine.Epitaph())
}

func (s *supervisor) machineName() string {
	if s.isVM() {
		return "VM"
	}
	return "sandbox"
}

// blame returns the end of the machine if that is why its agent failed to answer,
// and otherwise err.
func (s *supervisor) blame(l *life, err error) error {
	if err == nil {
		return nil
	}
	select {
	case <-l.agent.Done():
	default:
		return err
	}
	select {
	case <-l.machine.Done():
		return s.machineDeath(l)
	case <-time.After(finishTimeout):
		return err
	}
}

// conclude fills in the result from the ending and what the guest last reported.
func (s *supervisor) conclude(e ending, report agent.Report) {
	// A shell passes on the status of a child that was killed, but not the signal.
	if e.outcome == record.Exited && e.exit.Code == byForce.Code && report.Hits.OOMKills > 0 {
		e = *s.outOfMemory()
	}
	r := &s.result
	if e.outcome == record.StartFailed && !r.StartedAt.IsZero() {
		e = *lost("the command may have started, though the guest never said so: %s", e.message)
	}
	r.Outcome, r.ExitCode, r.Signal = e.outcome, e.exit.Code, e.exit.Signal
	r.Usage, _ = s.usage() // there is none if the start failed early
	r.Usage.Memory = 0

	note := func(limit, message string) {
		r.Note(message)
		if limit != "" {
			s.log.Add(record.Event{Type: record.TypeLimit, Source: record.Host, Limit: limit, Reason: message})
		}
	}
	limits := s.Plan.Limits
	if e.message != "" {
		note(e.limit, e.message)
	}
	if report.Hits.OOMKills > 0 && e.outcome != record.OOM {
		note("memory", fmt.Sprintf("a process was killed at the memory limit of %s", limits.Memory))
	}
	if report.Hits.RefusedForks > 0 {
		note("pids", fmt.Sprintf("new processes were refused at the pids limit of %d", limits.Pids))
	}
	if report.DiskFull {
		note("disk", fmt.Sprintf("the disk is full: the disk limit is %s", limits.Disk))
	}
}
