//go:build e2e && slow

package soak_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// A fault is something to break.
type fault string

const (
	// These kill a part of one task's sandbox, and are named as testbed.FindPart names it.
	killSupervisor fault = "supervisor"
	killGateway    fault = "gateway"
	killMachine    fault = "machine"

	// These strike the node, and whichever tasks it has.
	killPlugin fault = "plugin"
	killAgent  fault = "agent"
	killBoth   fault = "agent and plugin"
	stopAgent  fault = "agent restart"
	fillDisk   fault = "full disk"
	sealVault  fault = "sealed Vault"
)

// An odd says how many tasks in a thousand bring a fault with them.
type odd struct {
	fault    fault
	perMille int
}

var odds = []odd{
	{killSupervisor, 30}, {killGateway, 30}, {killMachine, 30},
	{killPlugin, 20}, {killAgent, 6}, {killBoth, 6}, {stopAgent, 3}, {fillDisk, 7}, {sealVault, 8},
	{"", 860},
}

// A blow is a fault that has landed. It spans the time until what it broke was back.
type blow struct {
	fault fault
	span
	victim *task // or nil for the whole node
}

// strike injects a task's fault.
func (w *world) strike(ctx context.Context, k *task) error {
	var (
		turn *sync.Mutex
		do   func() error
		// What stays broken does so for long enough that tasks start and end meanwhile.
		outage = time.Second + k.pause*3
	)
	switch k.fault {
	case "":
		return nil
	case killSupervisor, killGateway, killMachine:
		w.killPart(k)
		return nil
	case killPlugin:
		turn, do = &w.agentTurn, func() error { return w.Nomad.KillPlugin(ctx) }
	case killAgent, killBoth, stopAgent:
		turn, do = &w.agentTurn, func() error { return w.endAgent(ctx, k.fault) }
	case fillDisk:
		turn, do = &w.diskTurn, func() error { return w.fillDisk(outage) }
	case sealVault:
		turn, do = &w.vaultTurn, func() error { return w.sealVault(ctx, outage) }
	}
	turn.Lock()
	defer turn.Unlock()
	time.Sleep(k.delay)
	began := time.Now()
	if err := do(); err != nil {
		return fmt.Errorf("inject the fault %q: %w", k.fault, err)
	}
	w.landed(blow{k.fault, span{began, time.Now()}, nil})
	return nil
}

func (w *world) landed(b blow) {
	w.blowsMu.Lock()
	defer w.blowsMu.Unlock()
	w.blows = append(w.blows, b)
}

// suffered reports whether one of the faults landed on the task, or on the node while that had it.
func (w *world) suffered(k *task, faults ...fault) bool {
	w.blowsMu.Lock()
	defer w.blowsMu.Unlock()
	return slices.ContainsFunc(w.blows, func(b blow) bool {
		return slices.Contains(faults, b.fault) && (b.victim == k || b.victim == nil && b.overlaps(k.life))
	})
}

// killPart misses if the sandbox ends first.
func (w *world) killPart(k *task) {
	after := func(d time.Duration) bool {
		select {
		case <-time.After(d):
			return true
		case <-k.over:
			return false
		}
	}
	const poll = 25 * time.Millisecond
	var id string
	for id == "" && after(poll) {
		if box := w.sandboxOf(k); box != nil {
			id = box.ID()
		}
	}
	for k.late && w.testify(k.name).from.IsZero() {
		if !after(poll) {
			return
		}
	}
	for wait := k.delay; id != "" && after(wait); wait = poll {
		pid, err := testbed.FindPart(w.Nomad.StateDir, id, string(k.fault))
		if now := time.Now(); err == nil && syscall.Kill(pid, syscall.SIGKILL) == nil {
			w.landed(blow{k.fault, span{now, now}, k})
			return
		}
	}
}

// sandboxOf returns nil while the task has none.
func (w *world) sandboxOf(k *task) *sandbox.Sandbox {
	boxes, _ := sandbox.Host{StateDir: w.Nomad.StateDir}.List() // they come and go
	if i := slices.IndexFunc(boxes, func(s *sandbox.Sandbox) bool { return s.Labels()["nomad.job"] == k.job }); i >= 0 {
		return boxes[i]
	}
	return nil
}

func (w *world) endAgent(ctx context.Context, how fault) error {
	plugin, err := w.Nomad.PluginPID()
	if err != nil {
		return err
	}
	if how == stopAgent {
		w.Nomad.StopClient(syscall.SIGTERM)
	} else {
		w.Nomad.StopClient(syscall.SIGKILL)
	}
	if how == killBoth {
		_ = syscall.Kill(plugin, syscall.SIGKILL) // being orphaned may have ended it
	}
	return w.Nomad.StartClient(ctx)
}

// fillDisk also takes what the sandboxes free meanwhile.
func (w *world) fillDisk(outage time.Duration) error {
	filler, err := testbed.NewDiskFiller(w.Nomad.StateDir)
	if err != nil {
		return err
	}
	for end := time.Now().Add(outage); err == nil && time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		err = filler.Fill()
	}
	return errors.Join(err, filler.Close())
}

func (w *world) sealVault(ctx context.Context, outage time.Duration) error {
	if err := w.Vault.Sys().SealWithContext(ctx); err != nil {
		return err
	}
	time.Sleep(outage)
	return w.Vault.Unseal(ctx)
}
