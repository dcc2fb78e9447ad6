package batch

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

// A Checked is a batch's results, each compared with its sealed record.
type Checked struct {
	Manifest Manifest
	// Results are in the file's order. One that its record does not bear out is [Tampered].
	Results []Result
	// Problems name those, the keys that are not trusted, and the records that have lost their lines.
	Problems []error
}

// Check reads the batch in dir, which may still be running.
func Check(dir string, trust record.Trust) (Checked, error) {
	manifest, err := ReadManifest(dir)
	if err != nil {
		return Checked{}, err
	}
	// These are listed first, so that a running batch has had time to write their lines.
	unlisted := listRecords(dir)
	c := Checked{Manifest: manifest}
	if _, err := ReadResults(dir, func(r Result) error {
		c.Results = append(c.Results, r)
		return nil
	}); err != nil {
		return Checked{}, err
	}

	distrust, flaws := make([]string, len(c.Results)), make([]error, len(c.Results))
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for i, r := range c.Results {
		group.Go(func() error {
			distrust[i], flaws[i] = r.check(dir, manifest.ID, trust)
			return nil
		})
	}
	_ = group.Wait() // nothing returns an error

	seen, unverified := map[string]bool{}, map[string]int{}
	for i, r := range c.Results {
		place := recordPath(r.ID, strconv.Itoa(r.Trial))
		if seen[place] {
			flaws[i] = errors.New("it has an earlier line too")
		}
		seen[place] = true
		delete(unlisted, r.Record)
		switch {
		case flaws[i] != nil:
			c.Problems = append(c.Problems, fmt.Errorf("%s:%d: trial %d of %q: %w", filepath.Join(dir, ResultsFile), i+1, r.Trial, r.ID, flaws[i]))
			c.Results[i] = Result{ID: r.ID, Trial: r.Trial, Labels: r.Labels, Record: r.Record, Status: Tampered, Message: flaws[i].Error()}
		case distrust[i] != "":
			c.Results[i].Unverified = true
			unverified[distrust[i]]++
		}
	}
	for _, reason := range slices.Sorted(maps.Keys(unverified)) {
		c.Problems = append(c.Problems, fmt.Errorf("%d of the records are unverified: %s", unverified[reason], reason))
	}
	if !isRunning(dir) {
		c.Problems = append(c.Problems, missingLines(dir, unlisted)...)
	}
	return c, nil
}

// check compares a line with its record, and says why if that has a seal which is not trusted.
func (r Result) check(dir, batchID string, trust record.Trust) (distrust string, err error) {
	switch {
	case r.Record == "" && r.Status == Errored && r.Score == nil:
		return "", nil
	case r.Record != recordPath(r.ID, strconv.Itoa(r.Trial)):
		return "", errors.New("the line does not name its own record")
	}
	var sealed Result
	finding, err := sealed.readRecord(filepath.Join(dir, r.Record), trust)
	if err != nil {
		return "", err
	}
	want := trial.Trial{Task: trial.Task{ID: r.ID, Labels: r.Labels}, Batch: batchID, Number: r.Trial, Seed: r.Seed}.Labels()
	got := maps.Clone(finding.Result.Labels)
	maps.DeleteFunc(got, func(name, _ string) bool { return !strings.HasPrefix(name, trial.LabelNamespace) })
	if !maps.Equal(got, want) {
		return "", errors.New("the record is of another batch or trial, or has other labels")
	}
	if v := finding.Result.Verifier; v != nil && v.Status == summary.Skipped && r.Status == Failed {
		sealed.Status = Failed // as earlier releases wrote it
	}
	for _, field := range []struct {
		name       string
		line, want any
	}{
		{"status", r.Status, sealed.Status}, {"score", r.Score, sealed.Score}, {"flags", r.Flags, sealed.Flags},
		{"rewards", r.Rewards, sealed.Rewards}, {"verification", r.Verification, sealed.Verification},
		{"outcome", r.Outcome, sealed.Outcome}, {"exit_code", r.ExitCode, sealed.ExitCode}, {"usage", r.Usage, sealed.Usage},
		{"duration_ns", r.Duration, sealed.Duration}, {"denied", r.Denied, sealed.Denied}, {"baseline_digest", r.BaselineDigest, sealed.BaselineDigest},
		{"images", r.Images, sealed.Images},
		{"tokens", min(r.Tokens.Total(), sealed.Tokens.Total()), sealed.Tokens.Total()}, // a line has those of earlier attempts too
	} {
		if !reflect.DeepEqual(field.line, field.want) {
			return "", fmt.Errorf("the line's %s is not the record's, which is %s", field.name, strings.TrimSpace(string(encode(field.want))))
		}
	}
	return finding.Reason, nil
}

// listRecords returns the paths of the records of trials' last attempts.
func listRecords(dir string) map[string]bool {
	places := map[string]bool{}
	tasks, _ := os.ReadDir(filepath.Join(dir, trialsDir)) // a line whose record cannot be read is a problem of its own
	for _, task := range tasks {
		attempts, _ := os.ReadDir(filepath.Join(dir, trialsDir, task.Name()))
		for _, attempt := range attempts {
			if _, err := strconv.Atoi(attempt.Name()); err == nil {
				places[filepath.Join(trialsDir, task.Name(), attempt.Name())] = true
			}
		}
	}
	return places
}

// missingLines names those of the records without a line that were judged. The line of
// an error is dropped to run its trial again.
func missingLines(dir string, places map[string]bool) (problems []error) {
	for _, place := range slices.Sorted(maps.Keys(places)) {
		var r Result
		if _, err := r.readRecord(filepath.Join(dir, place), record.AnyKey); err != nil || r.Status != Errored {
			problems = append(problems, fmt.Errorf("%s has no line in %s: that was removed, unless the batch was killed just before it wrote it", filepath.Join(dir, place), ResultsFile))
		}
	}
	return problems
}

func isRunning(dir string) bool {
	lock, err := flock.TryOpen(dir, flock.Shared)
	if err == nil {
		flock.Release(lock)
	}
	return errors.Is(err, flock.ErrBusy)
}
