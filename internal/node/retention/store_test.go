package retention

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A tape is a sink that keeps what it is given.
type tape struct {
	keeps    Coverage
	down     bool
	attempts int
	got      []string
}

func (*tape) Name() string { return "tape" }

func (s *tape) Keeps() Coverage { return s.keeps }

func (s *tape) Deliver(_ context.Context, e Entry, at *record.Cursor, _ bool) error {
	if s.attempts++; s.down {
		return errors.New("down")
	}
	return at.Advance(record.Dir(e.Dir), func(event record.Event, _ []byte) error {
		s.got = append(s.got, string(event.Type))
		return nil
	})
}

func testConfig(t *testing.T, sinks ...Sink) Config {
	return Config{Dir: t.TempDir(), MaxSize: 1 << 30, Sinks: sinks, HasSandbox: func(string) bool { return false }, Log: hclog.NewNullLogger()}
}

// A task plays a sandbox that writes its record.
type task struct {
	Entry
	*record.Log
	t *testing.T
}

func startTask(t *testing.T, a *Store, id string) task { return startTaskIn(t, a, "team", id) }

func startTaskIn(t *testing.T, a *Store, namespace, id string) task {
	dir, err := a.Reserve(Entry{ID: id, Namespace: namespace, Alloc: "alloc-" + id, AllocDir: t.TempDir(), Task: "agent"})
	must(t, err)
	must(t, record.Create(dir))
	log, err := record.OpenLog(dir)
	must(t, err)
	log.Add(record.Event{Type: record.TypeStart})
	entry, _ := a.Find(id)
	return task{entry, log, t}
}

func (k task) end() { k.endWith(record.Result{}) }

func (k task) endWith(result record.Result) {
	key, err := record.LoadKey(filepath.Join(k.t.TempDir(), "key"))
	result.Version = record.Version
	must(k.t, errors.Join(err, k.End(&result), record.Seal(k.Dir, result, key)))
}

func (k task) copyDir() string { return filepath.Join(k.AllocDir, record.PublicDir, "agent", "1") }

// runFor runs a record store for some of a synctest bubble's time.
func runFor(t *testing.T, a *Store, d time.Duration) {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	defer cancel()
	a.Run(ctx)
}

func TestDeliveryOutlastsFailuresAndRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := new(tape)
		config := testConfig(t, sink)
		a := New(config)
		k := startTask(t, a, "a")
		runFor(t, a, time.Minute)
		if sink.attempts != 1 {
			t.Errorf("an idle record was delivered %d times", sink.attempts)
		}

		k.Add(record.Event{Type: record.TypeExec})
		k.end()
		sink.down = true
		runFor(t, a, time.Hour)
		if stats := a.Stats(); stats.Pending["tape"] != 1 || stats.Failures["tape"] < 55 || stats.Failures["tape"] > 70 {
			t.Errorf("want a try a minute; got %+v", stats)
		}
		if _, err := record.Verify(k.copyDir()); err != nil {
			t.Errorf("one sink held up another: %v", err)
		}

		sink.down = false
		runFor(t, New(config), time.Second)
		attempts := sink.attempts
		runFor(t, New(config), time.Second)
		if got := strings.Join(sink.got, " "); got != "start exec end" || sink.attempts != attempts {
			t.Errorf("the sink got %q, and %d more calls after that", got, sink.attempts-attempts)
		}
	})
}

func TestAttemptsAreNumberedByTask(t *testing.T) {
	config := testConfig(t)
	for _, e := range []Entry{{ID: "a", Task: "x", Attempt: 1}, {ID: "b", Task: "y", Attempt: 1}, {ID: "c", Task: "x", Attempt: 2}, {ID: "c", Task: "x", Attempt: 2}} {
		a := New(config)
		_, err := a.Reserve(Entry{ID: e.ID, Alloc: "alloc", Task: e.Task})
		if got, _ := a.Find(e.ID); err != nil || got.Attempt != e.Attempt {
			t.Errorf("%s is attempt %d (%v), want %d", e.ID, got.Attempt, err, e.Attempt)
		}
	}
}

func TestDraftOfAKilledPluginIsRemoved(t *testing.T) {
	config := testConfig(t)
	startTask(t, New(config), "kept").end()
	abandoned := filepath.Join(config.Dir, "abandoned")
	must(t, os.Mkdir(abandoned, 0o700))
	must(t, os.WriteFile(filepath.Join(abandoned, ".id.json.123"), nil, 0o600))

	if kept, ok := New(config).Find("kept"); !ok || gone(kept.Dir) || !gone(abandoned) {
		t.Errorf("the record is found: %t; the draft's directory is gone: %t", ok, gone(abandoned))
	}
}

func TestARecordTakesItsFilesAlongAndNoOthers(t *testing.T) {
	config := testConfig(t)
	k := startTask(t, New(config), "old")
	k.end()
	must(t, os.Remove(k.AllocDir))
	parent := filepath.Dir(k.Dir)
	for _, name := range []string{"old.index", "old.retired", ".old.index.123", "older.index"} {
		must(t, os.WriteFile(filepath.Join(parent, name), nil, 0o600))
	}

	must(t, New(config).Sweep(time.Now().Add(time.Hour)))
	if left, _ := os.ReadDir(parent); len(left) != 1 || left[0].Name() != "older.index" {
		t.Errorf("%v are left", left)
	}
}

func TestRecordThatMayGrowIsNotSwept(t *testing.T) {
	config := testConfig(t)
	exists := true
	config.HasSandbox = func(string) bool { return exists }
	a := New(config)
	k := startTask(t, a, "a")
	must(t, os.RemoveAll(k.AllocDir))
	for _, exists = range []bool{true, false} {
		if must(t, a.Sweep(time.Now())); gone(k.Dir) == exists {
			t.Errorf("its sandbox exists: %t, and it is gone: %t", exists, gone(k.Dir))
		}
	}
}

func TestCopyIsWrittenThroughNothingPlanted(t *testing.T) {
	hardLink, fifo := os.Link, func(_, at string) error { return syscall.Mkfifo(at, 0o600) }
	openDir := func(_, at string) error { return errors.Join(os.Mkdir(at, 0o700), os.Chmod(at, 0o777)) }
	relativeLink := func(to, at string) error {
		relative, err := filepath.Rel(filepath.Dir(at), to)
		return errors.Join(err, os.Symlink(relative, at))
	}
	const attempt = record.PublicDir + "/agent/1/"
	for name, c := range map[string]struct {
		plant  func(to, at string) error
		to, at string
		copied bool
	}{
		"nothing":               {func(_, _ string) error { return nil }, "", record.PublicDir, true},
		"link to a directory":   {os.Symlink, "", record.PublicDir, false},
		"link within":           {relativeLink, "", record.PublicDir + "/agent", false},
		"a task's directory":    {openDir, "", record.PublicDir, false},
		"link as the log":       {relativeLink, "victim", attempt + record.AuditFile, true},
		"hard link as the log":  {hardLink, "victim", attempt + record.AuditFile, true},
		"FIFO as the log":       {fifo, "", attempt + record.AuditFile, true},
		"link as the result":    {os.Symlink, "victim", attempt + record.ResultFile, true},
		"link as our own draft": {relativeLink, "victim", attempt + ".draft", true},
	} {
		t.Run(name, func(t *testing.T) {
			a := New(testConfig(t))
			k := startTask(t, a, "a")
			secrets, at := filepath.Join(k.AllocDir, "secrets"), filepath.Join(k.AllocDir, c.at)
			must(t, errors.Join(os.Mkdir(secrets, 0o700), os.WriteFile(secrets+"/victim", nil, 0o600), os.MkdirAll(filepath.Dir(at), 0o700)))
			must(t, c.plant(filepath.Join(secrets, c.to), at))

			a.Publish(t.Context(), "a")
			k.Add(record.Event{Type: record.TypeExec})
			a.Publish(t.Context(), "a")
			live := 0
			_, _ = record.Read(k.copyDir(), func(record.Event) { live++ })
			if c.copied && live != 2 {
				t.Errorf("the running task's copy has %d events", live)
			}
			k.end()
			a.Publish(t.Context(), "a")

			if _, err := record.Verify(k.copyDir()); c.copied != (err == nil) {
				t.Errorf("want a copy: %t; got %v", c.copied, err)
			}
			files, _ := os.ReadDir(secrets)
			if victim, err := os.ReadFile(secrets + "/victim"); err != nil || len(victim) > 0 || len(files) != 1 {
				t.Errorf("something was written elsewhere: %v, %q, %v", files, victim, err)
			}
		})
	}
}

func TestAnUnpublishedRecordReachesOnlyTheSinks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := new(tape)
		config := testConfig(t, sink)
		first := New(config)
		_, err := first.Reserve(Entry{ID: "trial", Alloc: "worker", AllocDir: t.TempDir(), Task: "agent", Unpublished: true})
		must(t, err)
		trial, task := startTask(t, first, "trial"), startTask(t, first, "task")
		trial.end()
		task.end()

		runFor(t, New(config), time.Second) // as after a restart
		if _, err := record.Verify(task.copyDir()); err != nil {
			t.Errorf("an ordinary record is not published: %v", err)
		}
		if !gone(trial.copyDir()) || len(sink.got) != 4 {
			t.Errorf("the trial's record is published, or the sink got only %q", sink.got)
		}
	})
}
