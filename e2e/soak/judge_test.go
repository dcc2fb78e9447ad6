//go:build e2e && slow

package soak_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// The statuses with which the script says that a request failed.
const (
	apiFailed     = 98
	witnessFailed = 99
)

// lateness is how long after its deadline a task may still be heard from, before scaling.
const lateness = time.Second

// outcome is what Nomad has told the task's author.
func (k *task) outcome() record.Outcome {
	exit := k.state.Exit()
	if exit.Type == "" {
		return record.StartFailed
	}
	name, _, _ := strings.Cut(exit.Message, ":")
	switch outcome := record.Outcome(name); outcome {
	case record.Timeout, record.CPUTime, record.OOM, record.OutputLimit, record.Killed, record.Lost, record.StartFailed:
		return outcome
	}
	return record.Exited
}

// judge returns an error unless all that Nomad and the record say of a dead task is true.
func (w *world) judge(ctx context.Context, k *task) error {
	k.seen = w.testify(k.name)
	k.collectedTwice = w.suffered(k, killAgent, killBoth) && hasCollector(w.logOf(k))
	records := filepath.Join(w.Nomad.StateDir, "records", k.alloc)
	results, _ := filepath.Glob(filepath.Join(records, "*", record.ResultFile))
	for _, file := range results { // a start may have been made again, if its command never ran
		result, err := record.ReadResult(filepath.Dir(file))
		if err != nil {
			return err
		}
		if result.CreatedAt.After(k.result.CreatedAt) {
			k.record, k.result = filepath.Dir(file), result
		}
	}
	switch {
	case len(k.seen.runs) > 1:
		return fmt.Errorf("it ran %d times", len(k.seen.runs))
	case k.overrun() > testbed.Scale(lateness):
		return fmt.Errorf("it ran for %s after its deadline", k.overrun())
	case !k.blamesPlugin() && w.hasSandbox(k):
		return errors.New("its sandbox is alive, though Nomad has it for dead")
	case k.seen.to.After(k.life.to):
		return errors.New("it ran on after Nomad had it for dead")
	}
	return errors.Join(w.judgeOutcome(ctx, k), w.judgeRecord(k), w.search(records), w.search(w.allocDir(k)))
}

func (w *world) hasSandbox(k *task) bool {
	box := w.sandboxOf(k)
	return box != nil && box.Alive()
}

func (w *world) allocDir(k *task) string { return filepath.Join(w.Nomad.DataDir, "alloc", k.alloc) }

func (w *world) judgeOutcome(ctx context.Context, k *task) error {
	outcome, killed := k.outcome(), w.suffered(k, killSupervisor, killGateway, killMachine)
	switch {
	case outcome == record.StartFailed:
		return w.judgeFailedStart(k, killed)
	case outcome == record.Lost && killed:
		return nil
	case outcome == record.Exited && w.suffered(k, killGateway) && (k.result.ExitCode == witnessFailed || k.result.ExitCode == apiFailed):
		return nil // the script noticed before the supervisor did
	case outcome != k.kind.outcome:
		return fmt.Errorf("its outcome is %s, and nothing was done to cause that", outcome)
	case outcome == record.Timeout && k.life.to.Sub(k.life.from) < k.timeout():
		return errors.New("it timed out early")
	case outcome != record.Timeout && k.seen.words["ending"] == 0:
		return fmt.Errorf("its outcome is %s, but it never got so far", outcome)
	case outcome == record.Exited:
		return w.judgeExit(ctx, k)
	}
	return nil
}

// judgeFailedStart wants a fault to blame, and the message to name a lasting one.
func (w *world) judgeFailedStart(k *task, killed bool) error {
	said := k.state.String()
	switch {
	case len(k.seen.runs) > 0:
		return errors.New("it is said not to have started, but ran")
	case !k.state.Failed:
		return errors.New("it never started, and yet has not failed")
	case killed,
		w.suffered(k, fillDisk) && strings.Contains(strings.ToLower(said), "no space"),
		w.suffered(k, sealVault) && k.kind.name == "credential" && strings.Contains(said, "sealed"),
		w.suffered(k, killPlugin, killAgent, killBoth, stopAgent) && k.blamesPlugin():
		return nil
	}
	return errors.New("it did not start, for no reason that was injected")
}

// blame matches what Nomad or the next plugin says of a start that a plugin's death cut short.
var blame = regexp.MustCompile(`plugin (is shut down|ended|exited)|driver exited|supervisor ended before|code = Unavailable`)

// blamesPlugin reports whether the task's start failed in that way.
func (k *task) blamesPlugin() bool {
	for _, event := range k.state.Events {
		if (event.Type == nomad.TaskDriverFailure || event.Type == nomad.TaskSetupFailure) && blame.MatchString(event.DisplayMessage) {
			return true
		}
	}
	return false
}

func (w *world) judgeExit(ctx context.Context, k *task) error {
	got, want := k.state.Exit().ExitCode, k.status
	if k.kind.name == "credential" && !k.seen.authorized {
		want = apiFailed
		if !w.suffered(k, sealVault) {
			return errors.New("its credential did not work, though Vault did")
		}
	}
	switch {
	case len(k.result.Omitted) > 0 && (got != record.ExitFailure || !k.state.Failed || k.result.ExitCode != want):
		return fmt.Errorf("it exited with %d and its work is not whole, and Nomad has %d and failed = %t", want, got, k.state.Failed)
	case len(k.result.Omitted) > 0:
		return nil
	case got != want || k.state.Failed != (want != 0):
		return fmt.Errorf("it exited with %d, and Nomad has %d and failed = %t", want, got, k.state.Failed)
	case k.kind.name == "trespass" && k.seen.words["refused"] != 2:
		return errors.New("it was not refused both by name and by address")
	case k.kind.name == "credential" && k.seen.authorized:
		return w.awaitOutput(ctx, k, func(out string) bool { return strings.Contains(out, "your key is") })
	case k.kind.name == "output":
		lines := numbers(k.status * 40)
		if k.collectedTwice {
			return w.awaitOutput(ctx, k, func(out string) bool { return sorted(out) == sorted(lines) })
		}
		return w.awaitOutput(ctx, k, func(out string) bool { return out == lines })
	}
	return nil
}

func (w *world) logOf(k *task) string {
	return filepath.Join(w.allocDir(k), "alloc", "logs", "task.stdout.0")
}

func (w *world) awaitOutput(ctx context.Context, k *task, right func(string) bool) error {
	return testbed.Await(ctx, 10*time.Second, func() error {
		out, err := os.ReadFile(w.logOf(k))
		if err == nil && !right(string(out)) {
			return fmt.Errorf("its log, of %d bytes, is not what it printed (its agent was killed: %t): %q", len(out), w.suffered(k, killAgent, killBoth), out)
		}
		return err
	})
}

// judgeRecord wants an intact record that agrees with Nomad. A driver failure may have
// come before there was one.
func (w *world) judgeRecord(k *task) error {
	switch exit := k.state.Exit(); {
	case k.record == "" && exit.Type == "":
		return nil
	case k.record == "":
		return errors.New("it has no result")
	case exit.Type == "" && !k.result.StartedAt.IsZero(),
		exit.Type != "" && (k.result.Outcome != k.outcome() || k.result.Status() != exit.ExitCode):
		return errors.New("its record and Nomad disagree")
	}
	_, err := record.Verify(k.record)
	return err
}

// search returns an error if any file at or below path holds the secret.
func (w *world) search(path string) error {
	err := filepath.WalkDir(path, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		data, err := os.ReadFile(path)
		if bytes.Contains(data, []byte(w.secret)) {
			return fmt.Errorf("the secret is in %s", path)
		}
		return err
	})
	if _, statErr := os.Stat(path); errors.Is(statErr, fs.ErrNotExist) {
		return nil
	}
	return err
}
