package supervisor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
)

// legacyFile, beside a saved VM, is what its programs may have cached of their gateway.
const legacyFile = "gateway"

// traits are what the plan leaves in a guest's kernel, for a clone to live with.
func (s *supervisor) traits() machine.Shape {
	return machine.Shape{
		"audit level":                 string(s.Plan.Audit.Level),
		"list of denied system calls": fmt.Sprint(slices.Sorted(slices.Values(s.Plan.DenySyscalls))),
	}
}

func (s *supervisor) openEstate() (*egress.GatewayState, error) {
	if s.Restore == "" {
		return egress.NewGatewayState(nil), nil
	}
	legacy, err := os.ReadFile(filepath.Join(s.Restore, legacyFile))
	if err != nil {
		return nil, fmt.Errorf("read the snapshot: %w", err)
	}
	return egress.NewGatewayState(legacy), nil
}

// still wakes the sandbox, and runs use while its workload is frozen and its agent is not.
func (s *supervisor) still(ctx context.Context, use func(context.Context, *wire.Client) error) error {
	defer s.activity.begin()()
	return s.change(ctx, func(ctx context.Context) error {
		if err := s.wake(ctx); err != nil {
			return err
		}
		if err := s.freeze(ctx); err != nil {
			return err
		}
		return errors.Join(use(ctx, s.agent), s.thawOrEnd(ctx))
	})
}

// saveMemory writes the VM in an empty directory, from which Restore makes clones. It is
// called within still, so that each clone's workload wakes frozen.
func (s *supervisor) saveMemory(ctx context.Context, dir string) error {
	if len(s.Disks) > 0 {
		return wire.Invalid.Errorf("the memory of a sandbox with a named volume cannot be saved, since its clones would " +
			"all have that volume mounted; save its disk only")
	}
	asking, cancel := context.WithTimeout(ctx, cleanUpTimeout)
	defer cancel()
	legacy, err := s.estate.Save(asking)
	if err == nil {
		err = os.WriteFile(filepath.Join(dir, legacyFile), legacy, 0o600)
	}
	if err != nil {
		return fmt.Errorf("save the sandbox's certificate authority: %w", err)
	}
	return s.whileHalted(func() error { return s.machine.Save(ctx, dir) })
}

// startClone has a CPU limit from the first, unlike a boot: the guest has run a workload,
// and may not be as frozen as it said.
func (s *supervisor) startClone(ctx context.Context) error {
	if err := s.limitCPUForMove(); err != nil {
		return err
	}
	return s.launch(ctx, s.Restore)
}

// limitCPUForMove allows at least a core, since saving or restoring a VM is not the
// workload's doing.
func (s *supervisor) limitCPUForMove() error {
	return s.groups.sandbox.LimitCPU(max(s.Plan.Limits.CPUs, 1))
}

// whileHalted runs move, which saves or restores the VM.
func (s *supervisor) whileHalted(move func() error) error {
	s.halted.Store(true)
	defer s.halted.Store(false)
	if err := s.limitCPUForMove(); err != nil {
		return err
	}
	err := move()
	if limitErr := s.limitCPU(); limitErr != nil {
		s.end(lost("%v", limitErr))
	}
	return err
}

// freeze stops the workload, and leaves the agent running.
func (s *supervisor) freeze(ctx context.Context) (err error) {
	freezing, cancel := context.WithTimeout(ctx, freezeTimeout)
	defer cancel()
	if s.isVM() {
		_, err = agent.Freeze.Call(freezing, s.agent, true)
	} else {
		err = s.groups.workload.Freeze(freezing)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("stop the workload's processes: %w", err), s.thaw(ctx))
	}
	return nil
}

// thaw undoes freeze. A VM may have stood still meanwhile, or been copied.
func (s *supervisor) thaw(ctx context.Context) error {
	if !s.isVM() {
		return s.groups.workload.Thaw()
	}
	ctx, cancel := context.WithTimeout(ctx, freezeTimeout)
	defer cancel()
	err := s.refreshGuest(ctx)
	if err == nil {
		_, err = agent.Freeze.Call(ctx, s.agent, false)
	}
	return err
}

// thawOrEnd leaves no sandbox frozen that seems to be running, and that nothing would wake.
func (s *supervisor) thawOrEnd(ctx context.Context) error {
	err := s.thaw(ctx)
	if err != nil {
		s.end(lost("the workload could not be let go on: %v", fromGuest(err)))
	}
	return err
}

// refreshGuest gives a VM the time, and random numbers that no other has.
func (s *supervisor) refreshGuest(ctx context.Context) error {
	if !s.isVM() {
		return nil
	}
	req := agent.RefreshRequest{Now: time.Now()}
	_, _ = rand.Read(req.Entropy[:]) // cannot fail
	_, err := agent.Refresh.Call(ctx, s.agent, req)
	return err
}

// releaseClone lets the processes of a snapshot go on, once all that is the new task's
// is in place: its name, its audit and its limits.
func (s *supervisor) releaseClone(ctx context.Context) error {
	if s.Restore == "" {
		return nil
	}
	if err := s.awaitClaim(ctx); err != nil {
		return err
	}
	name := "paddock-" + strings.ToLower(rand.Text()[:10])
	if _, err := agent.Rename.Call(ctx, s.agent, name); err != nil {
		return err
	}
	if err := s.limitCPU(); err != nil {
		return err
	}
	what := "a snapshot"
	if s.From != nil {
		what = "snapshot " + s.From.Name
	}
	s.recordState(fmt.Sprintf("restored the memory and processes of %s, with the host name %s", what, name))
	return s.thaw(ctx)
}
