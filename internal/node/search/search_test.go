package search

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// minute returns a time in the life of the tests' sandboxes, which run from minute 0 to minute 100.
func minute(n int) time.Time { return time.Date(2026, 3, 1, 0, n, 0, 0, time.UTC) }

func hosts(entries ...string) (all []plan.Destination) {
	for _, entry := range entries {
		all = append(all, must(plan.ParseDestination(entry)))
	}
	return all
}

func connect(at int, host string, port uint16, verdict string) record.Event {
	return record.Event{Time: minute(at), Type: record.TypeNet, Host: host, Port: port, Verdict: verdict}
}

func ask(at int, model string, tokens int) record.Event {
	return record.Event{
		Time: minute(at), Type: record.TypeHTTP, Host: "api.test", Port: 443, Credential: "model", Status: 200,
		ModelUse: summary.ModelUsage{Model: model, InputTokens: tokens},
	}
}

// writeLog writes events with times of the test's choosing, and no chain.
func writeLog(dir string, events ...record.Event) {
	var log []byte
	for _, e := range slices.Concat([]record.Event{{Time: minute(0), Type: record.TypeStart}}, events, []record.Event{{Time: minute(100), Type: record.TypeEnd}}) {
		log = append(append(log, must(json.Marshal(e))...), '\n')
	}
	must(0, errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, record.AuditFile), log, 0o600)))
}

func ended(id string) record.Result {
	return record.Result{
		Version: record.Version, ID: id, Outcome: record.Exited, CreatedAt: minute(0), EndedAt: minute(100),
		Plan: plan.Plan{Credentials: []plan.Credential{{Name: "model"}, {Name: "db"}}},
	}
}

// A machine is a state directory with records.
type machine struct {
	*Searcher
	t testing.TB
}

func newMachine(t testing.TB) machine {
	return machine{&Searcher{Host: sandbox.Host{StateDir: t.TempDir()}}, t}
}

func (m machine) dir(id string) string { return filepath.Join(m.Host.UnattendedRecordsDir(), id, "1") }

func (m machine) add(r record.Result, events ...record.Event) {
	writeLog(m.dir(r.ID), events...)
	must(0, record.WriteResult(m.dir(r.ID), r))
}

func (m machine) search(f records.Filter) (found []records.Match) {
	must(0, m.Search(m.t.Context(), f, must(m.OfHost()), func(match records.Match) error {
		found = append(found, match)
		return nil
	}))
	return found
}

// want checks a search twice, since the first makes the indexes. Each match is written as
// "ID allowed/denied/tokens", with ! for a doubt, or ? if it is unproven.
func (m machine) want(f records.Filter, want string) {
	m.t.Helper()
	for range 2 {
		var got []string
		for _, match := range m.search(f) {
			line := fmt.Sprintf("%s %d/%d/%d", match.ID, match.Allowed, match.Denied, summary.TotalTokens(match.Models))
			if match.Unproven {
				line += "?"
			} else if match.Doubt != "" {
				line += "!"
			}
			got = append(got, line)
		}
		slices.Sort(got)
		if strings.Join(got, ", ") != want {
			m.t.Errorf("%s: got %q, want %q", must(json.Marshal(f)), got, want)
		}
	}
}

func TestOneEventMustPassEveryFilter(t *testing.T) {
	m := newMachine(t)
	m.add(ended("a"), connect(1, "pypi.org", 443, record.Allow), connect(2, "x.evil.test", 22, record.Deny), ask(3, "big", 10))
	m.add(ended("b"), connect(1, "evil.test", 443, record.Allow), connect(2, "10.1.2.3", 80, record.Deny),
		record.Event{Time: minute(3), Type: record.TypeSocket, Source: record.Guest, Host: "pypi.org"})

	m.want(records.Filter{}, "a 2/1/10, b 1/1/0")
	m.want(records.Filter{Hosts: hosts("PyPI.org.")}, "a 1/0/0")
	m.want(records.Filter{Hosts: hosts("evil.test")}, "b 1/0/0")
	m.want(records.Filter{Hosts: hosts("*.evil.test")}, "a 0/1/0")
	m.want(records.Filter{Hosts: hosts("*.evil.test:443", "vil.test")}, "")
	m.want(records.Filter{Hosts: hosts("*:20-80")}, "a 0/1/0, b 0/1/0")
	m.want(records.Filter{Hosts: hosts("10.0.0.0/8")}, "b 0/1/0")
	m.want(records.Filter{Hosts: hosts("pypi.org"), Verdict: record.Deny}, "")
	m.want(records.Filter{Credentials: []string{"Model"}, Verdict: record.Allow}, "a 1/0/10")
	m.want(records.Filter{Credentials: []string{"db"}}, "")
	m.want(records.Filter{Credentials: []string{"db"}, OrHolding: true}, "a 0/0/0, b 0/0/0")
	m.want(records.Filter{Running: true}, "")
	m.want(records.Filter{Namespace: "other"}, "")
}

func TestAHostMatchesANameThatWasOnlyLookedUp(t *testing.T) {
	m := newMachine(t)
	m.add(ended("a"), record.Event{Time: minute(10), Type: record.TypeDNS, Host: "c2VjcmV0.evil.test", Query: "TXT"})
	m.want(records.Filter{Hosts: hosts("*.evil.test")}, "a 0/0/0")
	m.want(records.Filter{Hosts: hosts("*.evil.test"), Since: minute(11)}, "")
	m.want(records.Filter{Hosts: hosts("*.evil.test:443", "other.test")}, "")
	m.want(records.Filter{Hosts: hosts("*.evil.test"), Verdict: record.Allow}, "")
	m.want(records.Filter{Verdict: record.Deny}, "")
}

func TestAWindowTakesPartOfALongTask(t *testing.T) {
	m := newMachine(t)
	m.add(ended("a"), connect(5, "db.test", 5432, record.Allow),
		record.Event{Time: minute(5), Type: record.TypeLogin, Host: "db.test", Port: 5432, Credential: "db"},
		ask(10, "big", 1), ask(50, "big", 20),
		record.Event{Time: minute(70), Type: record.TypeClose, Host: "db.test", Port: 5432, Duration: 65 * time.Minute},
		ask(90, "big", 300))

	m.want(records.Filter{Since: minute(50)}, "a 2/0/320")
	m.want(records.Filter{Since: minute(10), Until: minute(50)}, "a 1/0/1")
	m.want(records.Filter{Hosts: hosts("api.test"), Since: minute(20), Until: minute(40)}, "")
	m.want(records.Filter{Credentials: []string{"db"}, Since: minute(20), Until: minute(40)}, "a 0/0/0") // its session was open
	m.want(records.Filter{Hosts: hosts("db.test"), Since: minute(71)}, "")
	m.want(records.Filter{Since: minute(95)}, "a 0/0/0")
	m.want(records.Filter{Since: minute(101)}, "")
	m.want(records.Filter{Until: minute(0)}, "")
}

func TestMergedEventsAreCounted(t *testing.T) {
	const floods = 12_000
	m, r := newMachine(t), ended("a")
	must(0, record.Create(m.dir("a")))
	log := must(record.OpenLog(m.dir("a")))
	for range floods {
		log.Add(record.Event{Type: record.TypeNet, Source: record.Host, Host: "evil.test", Port: 443, Verdict: record.Deny, Reason: strings.Repeat("no ", 30)})
	}
	must(0, errors.Join(log.End(&r), record.WriteResult(m.dir("a"), r)))
	if events := must(record.Skim(record.Dir(m.dir("a")), 0, func(record.Event) {})); events > 3<<20 {
		t.Fatalf("the log has %d bytes, so it merged nothing", events)
	}
	m.want(records.Filter{Hosts: hosts("evil.test")}, fmt.Sprintf("a 0/%d/0", floods))
}

func TestWhatALogCannotRuleOutIsInDoubt(t *testing.T) {
	m := newMachine(t)
	repeat := record.Event{Time: minute(60), Type: record.TypeRepeat, Of: record.TypeNet, Count: 7, Host: "evil.test", Port: 443, Verdict: record.Deny}
	m.add(ended("merged"), connect(1, "evil.test", 443, record.Deny), repeat)
	m.want(records.Filter{Hosts: hosts("evil.test")}, "merged 0/8/0")
	m.want(records.Filter{Hosts: hosts("evil.test"), Since: minute(30)}, "merged 0/0/0?")
	m.want(records.Filter{Hosts: hosts("evil.test"), Since: minute(61)}, "")

	m = newMachine(t)
	lost := ended("lost")
	lost.Models = []summary.ModelTotal{{Model: "big", Requests: 3, InputTokens: 30}}
	m.add(lost, ask(1, "big", 10), record.Event{Time: minute(60), Type: record.TypeLost, Of: record.TypeHTTP, Count: 2})
	m.add(ended("other"), record.Event{Time: minute(60), Type: record.TypeLost, Of: record.TypeFile, Count: 2})
	m.want(records.Filter{}, "lost 1/0/30!, other 0/0/0")
	m.want(records.Filter{Hosts: hosts("evil.test")}, "lost 0/0/0?")
	m.want(records.Filter{Credentials: []string{"not-in-its-plan"}}, "")

	m = newMachine(t)
	died := ended("died")
	died.SealedLate = true
	m.add(died, connect(1, "api.test", 443, record.Allow))
	m.want(records.Filter{Credentials: []string{"model"}}, "died 0/0/0?")
	m.want(records.Filter{Hosts: hosts("evil.test")}, "")
}

func TestARecordThatCannotBeReadIsNotPassedOver(t *testing.T) {
	for file, content := range map[string]string{record.AuditFile: "nonsense\n", record.ResultFile: `{"version": 99}`} {
		m := newMachine(t)
		m.add(ended("a"))
		must(0, os.WriteFile(filepath.Join(m.dir("a"), file), []byte(content), 0o600))
		if found := m.search(records.Filter{Hosts: hosts("evil.test")}); len(found) != 1 || !found[0].Unproven || found[0].Record != m.dir("a") {
			t.Errorf("with a bad %s: got %+v", file, found)
		}
	}
}

func TestAVerifierAndASetUpCountOnceUnderTheirTask(t *testing.T) {
	m := newMachine(t)
	m.add(ended("a"), ask(1, "big", 1))
	writeLog(filepath.Join(m.dir("a"), record.GraderDir), ask(99, "judge", 20))
	writeLog(filepath.Join(m.dir("a"), sandbox.SetupRecordDir), connect(0, "pypi.org", 443, record.Allow))
	m.want(records.Filter{}, "a 3/0/21")
}

func TestLabels(t *testing.T) {
	m := newMachine(t)
	for id, labels := range map[string]map[string]string{
		"job":    record.MetaLabels(map[string]string{"Cost-Centre": "7", "team": "red", "serve.key": "alice"}),
		"trial":  {record.TrialPrefix + "team": "red"},
		"served": {"serve.key": "alice"},
	} {
		r := ended(id)
		r.Labels = labels
		m.add(r)
	}
	m.want(records.Filter{Labels: map[string]string{"team": "red"}}, "job 0/0/0, trial 0/0/0")
	m.want(records.Filter{Labels: map[string]string{"team": "red", "Cost-Centre": "7"}}, "job 0/0/0")
	m.want(records.Filter{Labels: map[string]string{"serve.key": "alice"}}, "served 0/0/0")
}

func TestAnIndexNeverChangesAnAnswer(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	host := func() string { return fmt.Sprintf("h%d.test", random.IntN(2*maxContacts)) }
	var events []record.Event
	for i := range 4 * maxContacts {
		e := connect(i*100/(4*maxContacts), host(), 443, record.Deny)
		if i%3 == 0 {
			e = ask(i*100/(4*maxContacts), fmt.Sprint("m", random.IntN(100)), 1+random.IntN(100))
		}
		events = append(events, e)
	}
	m := newMachine(t)
	m.add(ended("a"), events...)
	for range 40 {
		f := records.Filter{Since: minute(random.IntN(2) * random.IntN(50)), Until: minute(50 + random.IntN(90))}
		if random.IntN(2) == 0 {
			f.Hosts = hosts(host(), "api.test")
		}
		allowed, denied, tokens := 0, 0, 0
		for _, e := range events {
			if e.Time.Before(f.Since) || !e.Time.Before(f.Until) || f.Hosts != nil && e.Host != "api.test" && e.Host != f.Hosts[0].String() {
				continue
			}
			tokens += e.ModelUse.Tokens()
			if e.Verdict == record.Deny {
				denied++
			} else {
				allowed++
			}
		}
		m.want(f, fmt.Sprintf("a %d/%d/%d", allowed, denied, tokens))
	}
	if _, ok := readIndex(filepath.Join(m.dir("a"), ".index")); !ok {
		t.Error("no index was made")
	}
}

func TestARunningSandboxsOpenConnectionIsInEveryWindow(t *testing.T) {
	dir := t.TempDir()
	must(0, record.Create(dir))
	log := must(record.OpenLog(dir))
	var running tail
	isFound := func() bool {
		a := activity{running: true, result: new(record.Result)}
		m := matcher{filter: records.Filter{Hosts: hosts("tunnel.test"), Since: time.Now()}}
		running.read(dir, &a)
		for _, c := range a.Contacts {
			m.add(c)
		}
		return m.found
	}
	log.Add(record.Event{Type: record.TypeNet, Host: "tunnel.test", Port: 22, Verdict: record.Allow, Reason: "allowed, but it has no address"})
	if isFound() {
		t.Error("a connection that was never opened is found")
	}
	log.Add(record.Event{Type: record.TypeNet, Host: "tunnel.test", Port: 22, Verdict: record.Allow})
	if !isFound() {
		t.Error("an open connection is not found")
	}
	log.Add(record.Event{Type: record.TypeClose, Host: "tunnel.test", Port: 22})
	if isFound() {
		t.Error("a connection that closed before the window is found")
	}
	must(0, log.End(new(record.Result)))
}

func TestRecordsOfFormatVersion1AreSearched(t *testing.T) {
	m := machine{&Searcher{Host: sandbox.Host{StateDir: "../../formats/testdata/1/state"}}, t}
	found := m.search(records.Filter{})
	if len(found) == 0 || slices.ContainsFunc(found, func(m records.Match) bool { return m.Alloc == "" || m.CreatedAt.IsZero() || m.Unproven }) {
		t.Errorf("got %+v", found)
	}
}

// agentRun returns the events of a coding agent's run: 900 of its processes and files, 60 requests
// to a model, and 60 to a dozen other hosts.
func agentRun(random *rand.Rand) (events []record.Event) {
	for i := range 60 {
		host := fmt.Sprintf("host%d.example.com", random.IntN(12))
		events = append(events, ask(i, "big", random.IntN(50_000)), connect(i, host, 443, record.Allow),
			record.Event{Time: minute(i), Type: record.TypeHTTP, Host: host, Port: 443, Method: "GET", Path: "/simple/requests/", Status: 200},
			record.Event{Time: minute(i), Type: record.TypeClose, Host: host, Port: 443, Sent: 900, Received: 70_000},
			record.Event{Time: minute(i), Type: record.TypeUsage, Usage: &summary.Usage{CPU: time.Second}})
		for range 15 {
			events = append(events, record.Event{
				Time: minute(i), Type: record.TypeExec, Source: record.Guest, Path: "/usr/bin/python3", Dir: "/workspace",
				Argv: []string{"python3", "-m", "pytest", "tests/test_parser.py"}, Prev: strings.Repeat("0", 64),
			})
		}
	}
	return append(events, connect(60, "pastebin.com", 443, record.Deny))
}

// BenchmarkSearch searches a Nomad node's 10,000 records, all of which match. It includes finding
// them on the disk and encoding the matches.
func BenchmarkSearch(b *testing.B) {
	const count, distinctLogs = 10_000, 50
	m, random := newMachine(b), rand.New(rand.NewPCG(1, 2))
	logs := b.TempDir()
	for i := range distinctLogs {
		writeLog(filepath.Join(logs, fmt.Sprint(i)), agentRun(random)...)
	}
	var entries []retention.Entry
	for i := range count {
		e := retention.Entry{ID: fmt.Sprintf("box-%012d", i), Namespace: "agents", Job: "agent", Alloc: fmt.Sprintf("%036d", i), Task: "agent", Attempt: 1}
		e.Dir = filepath.Join(m.Host.TaskRecordsDir(), e.Alloc, e.ID)
		r := ended(e.ID)
		r.Labels = map[string]string{
			"nomad.namespace": e.Namespace, "nomad.job": e.Job, "nomad.alloc": e.Alloc, "nomad.task": e.Task, "nomad.alloc_dir": e.Dir,
			"paddock.profile": "agents", "meta.team": fmt.Sprint("team", i%20), "meta.ticket": fmt.Sprint(i),
		}
		must(0, errors.Join(
			os.MkdirAll(e.Dir, 0o700), os.WriteFile(e.Dir+".json", must(json.Marshal(e)), 0o600),
			os.Link(filepath.Join(logs, fmt.Sprint(i%distinctLogs), record.AuditFile), filepath.Join(e.Dir, record.AuditFile)),
			os.WriteFile(filepath.Join(e.Dir, record.ResultFile), must(json.Marshal(r)), 0o600),
		))
		entries = append(entries, e)
	}
	for _, e := range entries {
		must(0, Indexer{}.Deliver(b.Context(), e, nil, true))
	}
	before := cpuTime()
	for b.Loop() {
		found := m.search(records.Filter{Hosts: hosts("pastebin.com"), Verdict: record.Deny, Since: minute(0)})
		if must(json.Marshal(found)); len(found) != count {
			b.Fatalf("found %d records", len(found))
		}
	}
	b.ReportMetric((cpuTime()-before).Seconds()/float64(b.N), "cpu-s/op")
}

// cpuTime returns what the process has used, which other load on the machine changes little.
func cpuTime() time.Duration {
	var usage syscall.Rusage
	must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
