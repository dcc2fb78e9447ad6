package export

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// A family is a metric's name, less "paddock_", with its type and its help. No label
// has a value that a workload or a job's author chooses, so the series are few.
type family struct{ name, kind, help string }

var (
	sandboxes     = family{"sandboxes", "gauge", "Sandboxes that exist on the node."}
	ended         = family{"tasks_ended_total", "counter", "Tasks that have ended."}
	cpuSeconds    = family{"cpu_seconds_total", "counter", "CPU time of the tasks that have ended."}
	startSeconds  = family{"start_seconds", "summary", "Time from a pulled image to a running command, of the tasks that have ended."}
	events        = family{"audit_events_total", "counter", "Events in audit logs."}
	lostEvents    = family{"audit_events_lost_total", "counter", "Events that audit logs report as lost."}
	decisions     = family{"egress_decisions_total", "counter", "Connections allowed, and connections or requests denied."}
	egressBytes   = family{"egress_bytes_total", "counter", "Bytes of the connections that have ended."}
	credentialUse = family{"credential_requests_total", "counter", "Requests that carried a brokered credential."}
	limitsReached = family{"limits_reached_total", "counter", "Times that a task ran into a limit."}
	pending       = family{"records_pending", "gauge", "Records that a sink lacks some of, those of running tasks included."}
	failures      = family{"record_delivery_failures_total", "counter", "Failed attempts to hand a record to a sink."}
	keptBytes     = family{"records_kept_bytes", "gauge", "Size of the records that have outlived their allocations."}
	dropped       = family{"records_dropped_total", "counter", "Records removed for room before every sink had them."}
)

// samples holds each family's values, by what follows its name on a line.
type samples map[family]map[string]float64

var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// labels spells pairs of names and values.
func labels(pairs ...string) string {
	var spelt []string
	for pair := range slices.Chunk(pairs, 2) {
		spelt = append(spelt, pair[0]+`="`+labelEscaper.Replace(pair[1])+`"`)
	}
	return "{" + strings.Join(spelt, ",") + "}"
}

func (s samples) add(f family, series string, value float64) {
	if s[f] == nil {
		s[f] = map[string]float64{}
	}
	s[f][series] += value
}

func (s samples) String() string {
	var b strings.Builder
	for _, f := range slices.SortedFunc(maps.Keys(s), func(a, b family) int { return strings.Compare(a.name, b.name) }) {
		fmt.Fprintf(&b, "# HELP paddock_%[1]s %[2]s\n# TYPE paddock_%[1]s %[3]s\n", f.name, f.help, f.kind)
		for _, series := range slices.Sorted(maps.Keys(s[f])) {
			fmt.Fprintf(&b, "paddock_%s%s %s\n", f.name, series, strconv.FormatFloat(s[f][series], 'f', -1, 64))
		}
	}
	return b.String()
}

// Metrics counts what is in records, from zero each time the plugin starts.
type Metrics struct {
	mu     sync.Mutex
	counts samples
}

// NewMetrics returns metrics that have counted nothing.
func NewMetrics() *Metrics { return &Metrics{counts: samples{}} }

// Name implements [retention.Sink].
func (*Metrics) Name() string { return "metrics" }

// Deliver implements [retention.Sink].
func (m *Metrics) Deliver(_ context.Context, entry retention.Entry, at *record.Cursor, final bool) error {
	add := func(f family, suffix string, value float64, pairs ...string) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.counts.add(f, suffix+labels(append([]string{"namespace", entry.Namespace}, pairs...)...), value)
	}
	err := at.Advance(record.Dir(entry.Dir), func(e record.Event, _ []byte) error {
		add(events, "", 1, "type", string(e.Type))
		switch {
		case e.Type == record.TypeLost:
			add(lostEvents, "", float64(e.Count))
		case e.Type == record.TypeNet:
			add(decisions, "", 1, "verdict", e.Verdict)
		case e.Type == record.TypeClose:
			add(egressBytes, "", float64(e.Sent), "direction", "sent")
			add(egressBytes, "", float64(e.Received), "direction", "received")
		case e.Type == record.TypeHTTP && e.Credential != "":
			add(credentialUse, "", 1, "credential", e.Credential)
		case e.Type == record.TypeLimit:
			add(limitsReached, "", 1, "limit", e.Limit)
		}
		return nil
	})
	if err != nil || !final {
		return err
	}
	if r, err := record.ReadResult(entry.Dir); err == nil {
		isolation := string(r.Plan.Isolation)
		add(ended, "", 1, "isolation", isolation, "outcome", string(r.Outcome))
		add(cpuSeconds, "", r.Usage.CPU.Seconds())
		if !r.StartedAt.IsZero() {
			add(startSeconds, "_sum", r.StartedAt.Sub(r.CreatedAt).Seconds(), "isolation", isolation)
			add(startSeconds, "_count", 1, "isolation", isolation)
		}
	}
	return nil
}

// MetricsType is the content type of what [Metrics.Write] writes.
const MetricsType = "text/plain; version=0.0.4; charset=utf-8"

// Write gives the counts, and the node's figures of the moment, in Prometheus's text format.
func (m *Metrics) Write(w io.Writer, sandboxCount int, stats retention.Stats) error {
	now := samples{}
	now.add(sandboxes, "", float64(sandboxCount))
	now.add(keptBytes, "", float64(stats.KeptBytes))
	now.add(dropped, "", float64(stats.Dropped))
	for sink, n := range stats.Pending {
		now.add(pending, labels("sink", sink), float64(n))
		now.add(failures, labels("sink", sink), float64(stats.Failures[sink]))
	}
	m.mu.Lock()
	maps.Copy(now, m.counts)
	text := now.String()
	m.mu.Unlock()
	_, err := io.WriteString(w, text)
	return err
}
