package supervisor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/keptdisk"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/audit"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/internal/supervisor/transfer"
	"github.com/paddock-sandbox/paddock/internal/sys/title"
)

const (
	// cutOffTimeout is how long the gateway of a sandbox that is being killed has to
	// report its connections.
	cutOffTimeout = 250 * time.Millisecond
	// cleanUpTimeout is how long the kernel has to kill a sandbox's processes.
	cleanUpTimeout = 30 * time.Second
)

// A supervisor holds the parts of one sandbox.
type supervisor struct {
	config  sandbox.Manifest
	dir     sandbox.Dir
	log     *record.Log
	notices *notices
	cgroups cgroups
	// prepared is the main goroutine's.
	prepared *preparation

	state     *stateMachine
	lifecycle *lifecycle
	lease     *lease
	stdio     *stdio
	egress    *egress.Service
	tripwire  *audit.Tripwire
	transfer  *transfer.Transfer
	keeper    *diskKeeper
	verifier  *verifier
	snapshots *snapshotter
	orders    *orders
	mover     *mover

	// The rest belongs to the main goroutine.
	auditor audit.Auditor // nil if the start failed early
	// origin keeps the snapshot that the sandbox started from until this process ends. A
	// reset needs it again, and so does the verifier after the tear-down.
	origin *snapshot.Snapshot
	// kept is the kept disk that the sandbox reads, if any.
	kept *keptdisk.Disk
	// cleanUps run in reverse order, once nothing is left in the sandbox.
	cleanUps []func()
	result   record.Result
}

// Main prepares a sandbox for its starter, waits to be assigned a task, supervises that, and
// returns when its result is stored. A spare returns sooner if it gets none.
func Main() error {
	if os.Getpid() != 1 {
		return errors.New("only paddock itself starts supervisors")
	}
	signalled := watchSignals()
	starter, brief, err := sandbox.MeetStarter()
	if err != nil {
		return err
	}
	prepared, err := prepare(brief, starter.Withdraw)
	if err != nil {
		return err
	}
	context.AfterFunc(signalled, starter.Withdraw)

	assignment, err := starter.AwaitAssignment()
	if errors.Is(err, io.EOF) {
		return prepared.discard()
	}
	var s *supervisor
	if err == nil {
		s, err = newSupervisor(assignment, prepared)
	}
	if err == nil {
		err = s.serveControl(assignment.Control)
	}
	if err != nil {
		return errors.Join(err, prepared.discard())
	}
	context.AfterFunc(signalled, func() { s.state.end(interrupted("%v", context.Cause(signalled))) })
	return s.run()
}

// run takes the sandbox from its start to its result.
func (s *supervisor) run() error {
	orphaned := s.watchStarter()

	// Whatever serves the workload goes on after the outcome is decided, so that the guest can finish.
	serving, stopServing := context.WithCancel(context.Background())
	defer stopServing()
	if err := s.start(serving); err != nil {
		s.state.end(endingOf(err, record.StartFailed))
		s.forgoShares()
	}
	e := s.state.awaitEnding()
	s.tearDown(e, stopServing)
	s.transfer.Close() // which waits for a caller's verifier to be gone
	s.result.Verifier = s.verifier.runFinal(s.result)

	err := s.dir.Finalize(s.config, s.log, &s.result)
	if isClosed(orphaned) {
		return s.dir.Remove()
	}
	return err
}

// newSupervisor makes the parts that callers can reach before the sandbox has started.
func newSupervisor(assignment sandbox.Assignment, prepared *preparation) (*supervisor, error) {
	dir := assignment.Dir
	title.SetLastArg(string(dir))
	config, err := dir.ReadManifest()
	if err != nil {
		return nil, err
	}
	log, err := record.OpenLog(config.RecordDir)
	if err != nil {
		return nil, fmt.Errorf("open the audit log: %w", err)
	}
	log.Redactor = record.NewRedactor(config.Plan)
	log.KeepRepeats = config.Role == sandbox.Verifier
	s := &supervisor{
		config: config, dir: dir, log: log, result: config.NewResult(), notices: newNotices(dir.NoticesPath()),
		prepared: prepared, cgroups: prepared.cgroups, egress: egress.NewService(config.Config), transfer: transfer.New(config.Config),
	}
	s.lifecycle = newLifecycle(config.Config, log.Add, s.cgroups)
	s.state = s.lifecycle.state
	s.lease = newLease(s.lifecycle, config.Labels)
	s.stdio = newStdio(config.Config, assignment.Stdio, &s.lifecycle.activity)
	s.keeper = &diskKeeper{config: config, dir: dir, transfer: s.transfer}
	s.verifier = &verifier{config: config, dir: dir, lifecycle: s.lifecycle, transfer: s.transfer, access: s.egress.Access}
	s.snapshots = &snapshotter{config: config, lifecycle: s.lifecycle, lease: s.lease, egress: s.egress, transfer: s.transfer}
	s.lifecycle.saver = s.snapshots
	s.orders = &orders{config: config, lifecycle: s.lifecycle, egress: s.egress, keeper: s.keeper, notify: s.notices.add, challenge: rand.Text()}
	s.mover = &mover{snapshotter: s.snapshots, orders: s.orders, stdio: s.stdio}
	if config.Move != nil {
		s.lease.inheritLabels(config.Move)
	}
	s.tripwire = &audit.Tripwire{
		Gateway: s.cgroups.gateway, Machine: s.cgroups.machine, Log: log.Add, Failed: s.endAsLost,
		Tripped: func(message string) {
			s.state.endByTripwire(killed("%s", message))
			s.killNow()
		},
	}
	return s, nil
}

// endAsLost ends a sandbox of which some part has failed.
func (s *supervisor) endAsLost(err error) { s.state.end(endingOf(err, record.Lost)) }

// killNow is for a sandbox that cannot be trusted to finish. If it fails, the tear-down tries again.
func (s *supervisor) killNow() { _ = s.cgroups.Kill() }

// watchSignals returns a context that ends, with its cause, when this process is asked to.
func watchSignals() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	go func() { cancel(fmt.Errorf("the supervisor got the signal %q", <-signals)) }()
	return ctx
}

// watchStarter ends an attached sandbox when its starter has gone, and then closes orphaned.
func (s *supervisor) watchStarter() (orphaned <-chan struct{}) {
	gone := make(chan struct{})
	if s.config.Lifetime == sandbox.Attached {
		go func() {
			_ = s.dir.AwaitStarterExit()
			close(gone)
			s.state.end(interrupted("the program that started the sandbox has gone"))
		}()
	}
	return gone
}

func (s *supervisor) usage() (summary.Usage, error) {
	stats, err := s.cgroups.Stats()
	return summary.Usage{
		CPU: stats.CPU, UserCPU: stats.UserCPU, SystemCPU: stats.SystemCPU, ThrottledCPU: stats.Throttled,
		Memory: stats.Memory, PeakMemory: stats.PeakMemory, Output: s.stdio.outputSize(),
	}, err
}

// tearDown leaves nothing of the sandbox, and completes the result.
func (s *supervisor) tearDown(e *ending, stopServing func()) {
	// A sandbox that did not end by itself loses its network first, before any wait for the guest.
	if e.outcome != record.Exited {
		s.egress.Flush(cutOffTimeout)
		s.egress.CutOff()
	}
	guest, report, err := s.lifecycle.finish()
	if err != nil {
		s.result.Note(err.Error())
	}
	if e.outcome == record.Exited {
		s.egress.Flush(finishTimeout)
	}
	s.fillResult(e, report)
	s.keeper.finish(guest, &s.result)
	s.config.NoteSaved(context.Background(), &s.result)
	if e.unsaved != nil {
		s.result.Omit("the paused sandbox", sanitize(e.unsaved).Error())
	}
	if s.lifecycle.quarantine.isOn() {
		s.collectQuarantined(guest)
	} else if guest != nil {
		s.transfer.Collect(guest.Agent(), &s.result)
		s.verifier.collectEvidence(guest, s.result)
	}

	s.removeProcesses()
	stopServing()
	s.tripwire.Close() // before the audit, whose probe is the older: the other order waits for an RCU grace period
	if s.auditor != nil {
		s.auditor.Close()
	}
	if err := s.egress.Close(); err != nil {
		s.result.Note(err.Error())
	}
	for _, cleanUp := range slices.Backward(s.cleanUps) {
		cleanUp()
	}
	s.prepared.close()

	s.result.Labels, s.result.Output = s.lease.recordedLabels(), s.stdio.digests()
	// Every offence has been reported by now, since the firewall and the tripwire are closed.
	if tripped := s.state.tripwireEnding(); tripped != nil && tripped != e {
		s.result.Outcome, s.result.ExitCode, s.result.Signal = tripped.outcome, tripped.exit.Code, tripped.exit.Signal
		s.result.Note(tripped.message)
	}
}

// collectQuarantined puts the patch in the record, for an operator to read. Nothing else of the
// work leaves the disk, and none of it is run. Guest is nil if there is no machine to collect from.
func (s *supervisor) collectQuarantined(guest *instance) {
	s.state.cancelVerifier()
	if !s.state.hasStarted() {
		return
	}
	if err := s.keeper.keepAsEvidence(); err != nil {
		s.result.Note(err.Error())
	}
	if guest != nil && s.transfer.WorkspaceDir() != "" {
		s.transfer.CollectPatch(context.Background(), guest.Agent(), &s.result)
	}
}

// removeProcesses kills all that is in the sandbox, and frees its cgroups and its disk.
func (s *supervisor) removeProcesses() {
	ctx, cancel := context.WithTimeout(context.Background(), cleanUpTimeout)
	defer cancel()
	// A file's blocks are freed when its last descriptor is closed, which can wait for the device.
	if disk, err := os.Open(filepath.Join(string(s.dir), sandbox.DiskFile)); err == nil {
		defer s.closeDisk(disk)
	}
	if err := s.dir.CleanUp(ctx, s.config); err != nil {
		s.result.Note(err.Error())
		return // closing the machine would wait for a process that does not die
	}
	s.lifecycle.launcher.discard()
}

// closeDisk frees the disk's blocks while the record is sealed, unless the record or a verifier
// needs the room. This process cannot end before they are free.
func (s *supervisor) closeDisk(disk *os.File) {
	const roomForRecord = 16 << 20
	var fs syscall.Statfs_t
	err := syscall.Fstatfs(int(disk.Fd()), &fs)
	if err != nil || fs.Bavail*uint64(fs.Bsize) < roomForRecord || s.verifier.hasFinalRun() {
		_ = disk.Close()
		return
	}
	go func() { _ = disk.Close() }()
}

// fillResult fills in the result from the ending and what the guest last reported.
func (s *supervisor) fillResult(e *ending, report agent.Report) {
	r, limits := &s.result, s.config.Plan.Limits
	r.Machine = s.lifecycle.launcher.description
	r.StartedAt = s.lifecycle.possibleStartTime()
	switch {
	// A shell passes on the status of a child that was killed, but not the signal.
	case e.outcome == record.Exited && e.exit.Code == exitKilled.Code && report.Hits.OOMKills > 0:
		e = outOfMemory(limits.Memory)
	case e.outcome == record.StartFailed && !r.StartedAt.IsZero():
		e = lost("the command may have started, though the guest never said so: %s", e.message)
	}
	r.Outcome, r.ExitCode, r.Signal, r.Crashed = e.outcome, e.exit.Code, e.exit.Signal, e.crashed
	r.Usage, _ = s.usage() // there is none if the start failed early
	r.Usage.Memory = 0

	note := func(limit, message string) {
		r.Note(message)
		if limit != "" {
			s.log.Add(record.Event{Type: record.TypeLimit, Source: record.Host, Limit: limit, Reason: message})
		}
	}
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
