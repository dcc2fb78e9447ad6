package batch

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A fakeWorker leaves real records, without a sandbox.
type fakeWorker struct {
	key record.Key
	// run returns how a trial ends, or its worker's error.
	run func(context.Context, trial.Trial) (record.Result, error)
}

func (fakeWorker) Node() string { return "node" }
func (fakeWorker) Close()       {}

func (w fakeWorker) Run(ctx context.Context, t trial.Trial, dir string) error {
	result, err := w.run(ctx, t)
	if err != nil {
		return err
	}
	if err := record.Create(dir); err != nil {
		return err
	}
	log, err := record.OpenLog(dir)
	if err != nil {
		return err
	}
	log.Add(record.Event{Type: record.TypeHTTP, Source: record.Host, ModelUse: summary.ModelUsage{InputTokens: 7, OutputTokens: 3}})
	if result.Message == "tripwire" {
		log.Add(record.Event{Type: record.TypeTripwire, Source: record.Host})
	}
	if result.Message == "no secret" {
		log.Add(record.Event{Type: record.TypeHTTP, Source: record.Host, Fault: true})
	}
	if result.Message == "revoked" {
		log.Add(record.Event{Type: record.TypeNet, Source: record.Host, Verdict: record.Deny, Code: plan.DenyRevoked})
	}
	result.Version, result.Labels = record.Version, t.Labels()
	if err := log.End(&result); err != nil {
		return err
	}
	return record.Seal(dir, result, w.key)
}

var passing = record.Result{Outcome: record.Exited}

// A fixture runs one batch any number of times.
type fixture struct {
	t *testing.T
	Batch
	dir string
}

func newFixture(t *testing.T, tasks int, run func(context.Context, trial.Trial) (record.Result, error)) *fixture {
	key, err := record.LoadKey(filepath.Join(t.TempDir(), "key"))
	must(t, err)
	text := []byte("id\n")
	for i := range tasks {
		text = fmt.Appendln(text, "t", i)
	}
	return &fixture{t, Batch{
		Tasks: readTasks(t, string(text)), Repeat: 1, Parallel: 1, Retries: 2, Progress: func(Counts) {}, Notify: func(string) {},
		NewWorker: func(context.Context) (Worker, error) { return fakeWorker{key, run}, nil },
	}, t.TempDir()}
}

func (r *fixture) run(ctx context.Context) (Summary, error) {
	dir, err := OpenDir(r.dir, r.Seed, r.Tasks.Len()*r.Repeat)
	if err != nil {
		return Summary{}, err
	}
	defer func() { must(r.t, dir.Close()) }()
	r.Dir = dir
	return r.Run(ctx)
}

func (r *fixture) results() (all []Result) {
	_, err := ReadResults(r.dir, func(result Result) error {
		all = append(all, result)
		return nil
	})
	must(r.t, err)
	return all
}

func wantError(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Errorf("the error is %v, not about %q", err, phrase)
	}
}

func TestEachTrialOnceWhateverFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			mu     sync.Mutex
			random = rand.New(rand.NewPCG(1, 2))
		)
		roll := func(n int) int {
			mu.Lock()
			defer mu.Unlock()
			return random.IntN(n)
		}
		r := newFixture(t, 12, func(ctx context.Context, _ trial.Trial) (record.Result, error) {
			time.Sleep(time.Duration(roll(1000)) * time.Millisecond)
			faults := []error{errors.New("gone"), errNotStarted, &trial.Error{Cause: trial.Busy}, &trial.Error{Cause: trial.Fault}}
			if i := roll(3 * len(faults)); i < len(faults) {
				return record.Result{}, faults[i]
			}
			return passing, ctx.Err()
		})
		r.Repeat, r.Parallel, r.Retries, r.Deadline = 3, 4, 100, 2*time.Second
		runs := 1
		for ; ; runs++ {
			if _, err := r.run(t.Context()); err == nil {
				break
			} else if _, bounded := errors.AsType[LimitError](err); !bounded {
				t.Fatal(err)
			}
			// The process may have died in the middle of a line.
			path := filepath.Join(r.dir, ResultsFile)
			info, err := os.Stat(path)
			must(t, err)
			must(t, os.Truncate(path, max(0, info.Size()-int64(roll(100)))))
		}

		seeds := map[uint32]bool{}
		for _, result := range r.results() {
			seeds[result.Seed] = true
			if _, err := record.ReadResult(filepath.Join(r.dir, result.Record)); err != nil || result.Status != Passed {
				t.Errorf("%+v: %v", result, err)
			}
		}
		if got := len(r.results()); got != 36 || len(seeds) != 36 || runs < 3 {
			t.Errorf("%d runs gave %d results of %d trials", runs, got, len(seeds))
		}
	})
}

func TestOnlyTheInfrastructuresFailuresAreRetried(t *testing.T) {
	judged := func(status summary.VerdictStatus, flags ...summary.Flag) record.Result {
		return record.Result{Outcome: record.Exited, Plan: plan.Plan{Verifier: &plan.Verifier{}}, Verifier: &summary.Verdict{Status: status, Flags: flags}}
	}
	for _, c := range []struct {
		result record.Result
		err    error
		want   string
	}{
		{result: passing, want: "passed exited 1 10"},
		{result: record.Result{Outcome: record.Exited, ExitCode: 125}, want: "failed exited 1 10"},
		{result: record.Result{Outcome: record.OOM, ExitCode: 137}, want: "failed oom 1 10"},
		{result: record.Result{Outcome: record.StartFailed, ExitCode: 127}, want: "failed start_failed 1 10"},
		{result: judged(summary.Failed), want: "failed exited 1 10"},
		{result: judged(summary.Passed), want: "passed exited 1 10"},
		{result: judged(summary.Passed, summary.Flag{Kind: summary.ScoreWritten}), want: "flagged exited 1 10"},
		{result: judged(summary.Unverified), want: "error exited 3 30"},
		{result: judged(summary.Skipped), want: "error exited 3 30"},
		{result: record.Result{Outcome: record.Exited, Omitted: []summary.Omission{{What: "big"}}}, want: "failed exited 1 10"},
		{result: record.Result{Outcome: record.Lost, ExitCode: 125, Crashed: true}, want: "failed lost 1 10"},
		{result: record.Result{Outcome: record.Exited, ExitCode: 1, Message: "no secret"}, want: "error exited 3 30"},
		{result: record.Result{Outcome: record.Exited, ExitCode: 1, Message: "revoked"}, want: "error exited 3 30"},
		{result: record.Result{Outcome: record.Exited, Message: "no secret"}, want: "passed exited 1 10"},
		{result: record.Result{Outcome: record.StartFailed, ExitCode: 125}, want: "error start_failed 3 30"},
		{result: record.Result{Outcome: record.Killed, ExitCode: 137, Message: "tripwire"}, want: "failed killed 1 10"},
		{result: record.Result{Outcome: record.Killed, ExitCode: 137}, want: "error killed 3 30"},
		{result: record.Result{Outcome: record.Lost, ExitCode: 125}, want: "error lost 3 30"},
		{err: &trial.Error{Cause: trial.Refused}, want: "error start_failed 1 0"},
		{err: &trial.Error{Cause: trial.Fault}, want: "error start_failed 3 0"},
		{err: errors.New("the node has gone"), want: "error lost 3 0"},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newFixture(t, 1, func(context.Context, trial.Trial) (record.Result, error) { return c.result, c.err })
			_, err := r.run(t.Context())
			must(t, err)
			got := r.results()[0]
			if got := fmt.Sprintf("%s %s %d %d", got.Status, got.Outcome, got.Attempts, got.Tokens.Total()); got != c.want {
				t.Errorf("status, outcome, attempts and tokens are %q, not %q", got, c.want)
			}
		})
	}
}

func TestAHoldStopsTheBatchAndCostsNoTrial(t *testing.T) {
	var held error = &trial.Error{Cause: trial.Held, Message: "alice ordered: quarantine"}
	r := newFixture(t, 3, func(context.Context, trial.Trial) (record.Result, error) { return passing, held })
	_, err := r.run(t.Context())
	wantError(t, err, "alice ordered")
	if got := r.results(); len(got) != 0 {
		t.Errorf("the results are %+v", got)
	}
	held = nil
	_, err = r.run(t.Context())
	must(t, err)
	if got := r.results(); len(got) != 3 {
		t.Errorf("after the release the results are %+v", got)
	}
}

// A brokenWorker's node can start nothing.
type brokenWorker struct{ Worker }

func (brokenWorker) Node() string { return "sick" }

func (brokenWorker) Run(context.Context, trial.Trial, string) error {
	return &trial.Error{Cause: trial.Fault}
}

func TestBrokenNodeCostsNoTrial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newFixture(t, 10, func(context.Context, trial.Trial) (record.Result, error) {
			time.Sleep(time.Minute)
			return passing, nil
		})
		healthy, err := r.NewWorker(t.Context())
		must(t, err)
		idle := make(chan Worker, 2)
		idle <- healthy
		idle <- brokenWorker{healthy}
		r.Parallel, r.NewWorker = 2, func(context.Context) (Worker, error) { return <-idle, nil }
		if counts, err := r.run(t.Context()); err != nil || counts.Passed != 10 || counts.Retries == 0 {
			t.Errorf("the batch came to %+v, %v", counts, err)
		}
	})
}

func TestLimits(t *testing.T) {
	for phrase, c := range map[string]struct {
		bound func(*Batch)
		done  int
	}{
		"--max-tokens is 25":  {func(b *Batch) { b.MaxTokens = 25 }, 3},
		"--max-failures is 2": {func(b *Batch) { b.MaxFailures = 2 }, 2},
		"--deadline of 1.5s":  {func(b *Batch) { b.Deadline, b.Parallel = 1500*time.Millisecond, 4 }, 4},
		"--patience of 1m0s: full": {func(b *Batch) {
			b.Patience, b.NewWorker = time.Minute, func(context.Context) (Worker, error) { return nil, trial.NewError(trial.Busy, errors.New("full")) }
		}, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newFixture(t, 10, func(ctx context.Context, _ trial.Trial) (record.Result, error) {
				time.Sleep(time.Second)
				return record.Result{Outcome: record.Exited, ExitCode: 1}, ctx.Err()
			})
			c.bound(&r.Batch)
			_, err := r.run(t.Context())
			if wantError(t, err, phrase); len(r.results()) != c.done {
				t.Errorf("%s: %d trials ran, not %d", phrase, len(r.results()), c.done)
			}
		})
	}
}

func TestWhatMayChangeBetweenRuns(t *testing.T) {
	r := newFixture(t, 1, func(context.Context, trial.Trial) (record.Result, error) { return passing, nil })
	_, err := r.run(t.Context())
	must(t, err)
	r.Tasks, r.Repeat = readTasks(t, "id,label.new\nmore,\nt 0,x\n"), 2
	if counts, err := r.run(t.Context()); err != nil || counts.Earlier != 1 || len(r.results()) != 4 {
		t.Errorf("more tasks and repeats gave %+v, %v", counts, err)
	}

	r.Tasks = readTasks(t, "id,command\nt 0,other\n")
	_, err = r.run(t.Context())
	wantError(t, err, `the task "t 0", on line 2 of its file, has changed`)
	r.Seed++
	_, err = r.run(t.Context())
	wantError(t, err, "has results from another")
	if got := len(r.results()); got != 4 {
		t.Errorf("the refusals left %d results", got)
	}
}

func TestEditedSourcesAreNeverMixed(t *testing.T) {
	for _, field := range []string{`"workspace": "%s"`, `"inputs": [{"source": "%s", "destination": "/in"}]`, `"verifier": {"command": "t", "files": ["%s:t"]}`} {
		dir, edit := t.TempDir(), false
		write := func(name, text string) { must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644)) }
		write("given", "one")
		r := newFixture(t, 1, func(context.Context, trial.Trial) (record.Result, error) {
			if edit {
				write("given", "three")
			}
			return passing, nil
		})
		r.Tasks = readTasks(t, fmt.Sprintf(`{"id": "a", `+field+`}`, dir))
		_, err := r.run(t.Context())
		must(t, err)

		r.Repeat++
		write("given", "two")
		_, err = r.run(t.Context())
		wantError(t, err, "has changed since this result")
		write("given", "one") // with a new time
		_, err = r.run(t.Context())
		must(t, err)

		r.Repeat++
		edit = true
		_, err = r.run(t.Context())
		wantError(t, err, "changed while the batch ran, most recently at "+filepath.Join(dir, "given"))
		if got := len(r.results()); got != 2 {
			t.Errorf("%s: there are %d results", field, got)
		}
	}
}

func TestLaterTrialsArePinnedToTheFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var moves atomic.Int32
		r := newFixture(t, 3, func(_ context.Context, sent trial.Trial) (record.Result, error) {
			result := passing
			result.ImageDigest = sent.Pin.Digest
			if result.ImageDigest == "" {
				result.ImageDigest = fmt.Sprint(moves.Add(1))
			}
			time.Sleep(time.Second)
			return result, nil
		})
		for r.Parallel = 2; r.Repeat <= 2; r.Repeat++ {
			_, err := r.run(t.Context())
			must(t, err)
		}
		digests := map[string]int{}
		for _, result := range r.results() {
			digests[result.BaselineDigest]++
		}
		if len(digests) != 1 || len(r.results()) != 6 || moves.Load() != 2 {
			t.Errorf("after %d look-ups the trials started from %v", moves.Load(), digests)
		}
	})
}

func TestCheckAcceptsAStoppedVerifierThatWasCountedAsFailed(t *testing.T) {
	r := newFixture(t, 1, func(context.Context, trial.Trial) (record.Result, error) {
		return record.Result{Outcome: record.Exited, Plan: plan.Plan{Verifier: &plan.Verifier{}}, Verifier: &summary.Verdict{Status: summary.Skipped}}, nil
	})
	r.Retries = 0
	_, err := r.run(t.Context())
	must(t, err)
	line := r.results()[0]
	for status, problems := range map[Status]int{Errored: 0, Failed: 0, Passed: 1} {
		line.Status = status
		must(t, os.WriteFile(filepath.Join(r.dir, ResultsFile), encode(line), 0o600))
		checked, err := Check(r.dir, record.AnyKey)
		if err != nil || len(checked.Problems) != problems {
			t.Errorf("%s: got %v and %v", status, checked.Problems, err)
		}
	}
}

func TestCheckFindsEveryEdit(t *testing.T) {
	replace := func(old, with string) func(string) string {
		return func(text string) string { return strings.Replace(text, old, with, 1) }
	}
	lines := func(order ...int) func(string) string {
		return func(text string) (edited string) {
			for _, i := range order {
				edited += strings.SplitAfter(text, "\n")[i]
			}
			return edited
		}
	}
	for want, edit := range map[string]func(string) string{
		"":                             lines(1, 0),
		"status is not the record's":   replace(`"failed"`, `"passed"`),
		"score is not the record's":    replace(`"exit_code":1`, `"exit_code":1,"score":1`),
		"tokens is not the record's":   replace(`"input":7`, `"input":0`),
		"has other labels":             replace(`"exit_code":1`, `"exit_code":1,"labels":{"model":"theirs"}`),
		"does not name its own record": replace(`"id":"t 1"`, `"id":"t 2"`),
		"an earlier line too":          lines(0, 0, 1),
		"has no line":                  lines(0),
	} {
		r := newFixture(t, 2, func(_ context.Context, sent trial.Trial) (record.Result, error) {
			return record.Result{Outcome: record.Exited, ExitCode: strings.Count(sent.Task.ID, "1")}, nil
		})
		_, err := r.run(t.Context())
		must(t, err)
		path := filepath.Join(r.dir, ResultsFile)
		text, err := os.ReadFile(path)
		must(t, err)
		must(t, os.WriteFile(path, []byte(edit(string(text))), 0o600))

		checked, err := Check(r.dir, record.AnyKey)
		must(t, err)
		if want != "" {
			wantError(t, errors.Join(checked.Problems...), want)
			continue
		}
		must(t, errors.Join(checked.Problems...))
		checked, err = Check(r.dir, record.OnlyKeys())
		must(t, err)
		wantError(t, errors.Join(checked.Problems...), "2 of the records are unverified")
	}
}

func TestPassRate(t *testing.T) {
	for want, tasks := range map[string][]Counts{
		"none, since no trial was judged; 2 in error": {{Errors: 2}},
		// Wilson's interval for 1 of 3, 5 of 10 and 10 of 10.
		"33.3% of 3 judged (95% interval 6.1% to 79.2%); 1 in error, which could make it 25.0% to 50.0%": {{Passed: 1}, {Failed: 1}, {Flagged: 1, Errors: 1}},
		"50.0% of 10 judged (95% interval 23.7% to 76.3%); 0 in error":                                   {{Passed: 5, Failed: 5}},
		"100.0% of 10 judged (95% interval 72.2% to 100.0%); 0 in error":                                 slices.Repeat([]Counts{{Passed: 1}}, 10),
		// Repeats that all end alike say no more than one trial of each task.
		"50.0% of 1000 judged (95% interval 23.7% to 76.3%); 0 in error": slices.Repeat([]Counts{{Passed: 100}, {Failed: 100}}, 5),
	} {
		var rate PassRate
		for _, task := range tasks {
			rate.AddTask(task)
		}
		if got := rate.String(); got != want {
			t.Errorf("the rate is %q, not %q", got, want)
		}
	}
}

func TestDirectoryIsOneBatchsAlone(t *testing.T) {
	path := t.TempDir()
	dir, err := OpenDir(path, nil, 1)
	must(t, err)
	_, err = OpenDir(path, nil, 1)
	wantError(t, err, "another `paddock batch`")
	must(t, errors.Join(dir.Close(), os.Remove(filepath.Join(path, manifestFile))))
	_, err = OpenDir(path, nil, 1)
	wantError(t, err, "is in the way")
}

func TestDirNamesStayApartAndInside(t *testing.T) {
	names := map[string]bool{}
	for _, id := range []string{"a_b", "a/b", "a b", "..", ".", "-rf", "/etc", strings.Repeat("é", maxID/2)} {
		name := dirName(id)
		if names[name] || filepath.Base(name) != name || strings.ContainsAny(name[:1], ".-") || len(name) > 255 {
			t.Errorf("%q became %q", id, name)
		}
		names[name] = true
	}
}

func TestRepeatsStayNearTheirImage(t *testing.T) {
	const images, repeat = 30, 4
	text := []byte("id,image\n")
	for i := range 2 * images { // an image's tasks are far apart
		text = fmt.Appendf(text, "%d,%d\n", i, i%images)
	}
	q, nodes := newQueue(readTasks(t, string(text)), repeat), []string{"a", "b", "c"}
	random, pulls, trials := rand.New(rand.NewPCG(3, 4)), map[string]bool{}, map[pendingTrial]bool{}
	for {
		node := nodes[random.IntN(len(nodes))]
		next, ok := q.take(node, false)
		if !ok {
			break
		}
		pulls[fmt.Sprint(node, next.task%images)], trials[next] = true, true
	}
	// Only the last images of each node are shared, so that none sits idle.
	if len(trials) != 2*images*repeat || len(pulls) > images+len(nodes) {
		t.Errorf("%d trials took %d pulls of %d images", len(trials), len(pulls), images)
	}
}
