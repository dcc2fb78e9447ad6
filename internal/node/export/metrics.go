package export

import (
	"context"
	"net/http"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// maxModelLabels is how many models have series of their own in each namespace.
const maxModelLabels = 32

// Metrics counts what is in records, from zero each time the plugin starts. No label but
// model has a value that a workload or a job's author chooses, so the series are few.
type Metrics struct {
	registry *prometheus.Registry

	tasksEnded, cpuSeconds, events, lostEvents     *prometheus.CounterVec
	decisions, bytes, credentialUse, limitsReached *prometheus.CounterVec
	startSeconds                                   *prometheus.SummaryVec
	modelTokens, denials                           *prometheus.CounterVec

	mu     sync.Mutex
	models map[string][]string // by namespace, those that have series
}

// NewMetrics returns metrics that have counted nothing.
func NewMetrics() *Metrics {
	registry := prometheus.NewRegistry()
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return promauto.With(registry).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	return &Metrics{
		registry:      registry,
		tasksEnded:    counter("paddock_tasks_ended_total", "Tasks that have ended.", "namespace", "isolation", "outcome"),
		cpuSeconds:    counter("paddock_cpu_seconds_total", "CPU time of the tasks that have ended.", "namespace"),
		events:        counter("paddock_audit_events_total", "Events in audit logs.", "namespace", "type"),
		lostEvents:    counter("paddock_audit_events_lost_total", "Events that audit logs report as lost.", "namespace"),
		decisions:     counter("paddock_egress_decisions_total", "Connections allowed, and connections or requests denied.", "namespace", "verdict"),
		denials:       counter("paddock_egress_denials_total", "Connections and requests denied, by the denial's code.", "namespace", "code"),
		bytes:         counter("paddock_egress_bytes_total", "Bytes of the connections that have ended.", "namespace", "direction"),
		credentialUse: counter("paddock_credential_requests_total", "Requests that carried a brokered credential.", "namespace", "credential"),
		limitsReached: counter("paddock_limits_reached_total", "Times that a task ran into a limit.", "namespace", "limit"),
		modelTokens:   counter("paddock_model_tokens_total", "Tokens that requests to models have used.", "namespace", "credential", "model", "direction"),
		models:        map[string][]string{},
		startSeconds: promauto.With(registry).NewSummaryVec(prometheus.SummaryOpts{
			Name: "paddock_start_seconds", Help: "Time from a pulled image to a running command, of the tasks that have ended.",
		}, []string{"namespace", "isolation"}),
	}
}

// Name implements [retention.Sink].
func (*Metrics) Name() string { return "metrics" }

// Keeps implements [retention.Sink].
func (*Metrics) Keeps() retention.Coverage { return retention.Nothing }

// Deliver implements [retention.Sink].
func (m *Metrics) Deliver(_ context.Context, entry retention.Entry, at *record.Cursor, final bool) error {
	err := at.Advance(record.Dir(entry.Dir), func(e record.Event, _ []byte) error {
		m.countEvent(entry.Namespace, e)
		return nil
	})
	if err != nil || !final {
		return err
	}
	if r, err := record.ReadResult(entry.Dir); err == nil {
		m.countResult(entry.Namespace, r)
	}
	return nil
}

// countEvent ignores negative amounts, on which a counter would panic.
func (m *Metrics) countEvent(namespace string, e record.Event) {
	e, times := e.Unmerged()
	m.events.WithLabelValues(namespace, string(e.Type)).Add(float64(times))
	switch {
	case e.Type == record.TypeLost:
		m.lostEvents.WithLabelValues(namespace).Add(float64(e.Count))
	case e.Type == record.TypeNet:
		m.decisions.WithLabelValues(namespace, e.Verdict).Add(float64(times))
		if e.Verdict == record.Deny {
			m.denials.WithLabelValues(namespace, string(e.Code)).Add(float64(times))
		}
	case e.Type == record.TypeClose:
		m.bytes.WithLabelValues(namespace, "sent").Add(float64(max(0, e.Sent)))
		m.bytes.WithLabelValues(namespace, "received").Add(float64(max(0, e.Received)))
	case e.UsesCredential():
		m.credentialUse.WithLabelValues(namespace, e.Credential).Add(float64(times))
		m.countTokens(namespace, e.Credential, e.ModelUse)
	case e.Type == record.TypeLimit:
		m.limitsReached.WithLabelValues(namespace, e.Limit).Inc()
	}
}

func (m *Metrics) countTokens(namespace, credential string, used summary.ModelUsage) {
	if used.Tokens() == 0 {
		return
	}
	model := m.modelLabel(namespace, used)
	m.modelTokens.WithLabelValues(namespace, credential, model, "input").Add(float64(max(0, used.InputTokens)))
	m.modelTokens.WithLabelValues(namespace, credential, model, "output").Add(float64(max(0, used.OutputTokens)))
}

// modelLabel gives a model its own label only once a provider has answered for it, so that a
// workload cannot use the labels up with names that it invents.
func (m *Metrics) modelLabel(namespace string, used summary.ModelUsage) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.models[namespace]
	if slices.Contains(known, used.Model) {
		return used.Model
	}
	if used.Estimated || used.Model == "" || len(known) == maxModelLabels {
		return record.OtherModels
	}
	m.models[namespace] = append(known, used.Model)
	return used.Model
}

func (m *Metrics) countResult(namespace string, r record.Result) {
	isolation := string(r.Plan.Isolation)
	m.tasksEnded.WithLabelValues(namespace, isolation, string(r.Outcome)).Inc()
	m.cpuSeconds.WithLabelValues(namespace).Add(max(0, r.Usage.CPU.Seconds()))
	if !r.StartedAt.IsZero() {
		m.startSeconds.WithLabelValues(namespace, isolation).Observe(r.StartedAt.Sub(r.CreatedAt).Seconds())
	}
}

// Serve answers one scrape with the counts, and with the node's current figures.
func (m *Metrics) Serve(w http.ResponseWriter, r *http.Request, sandboxes int, stats retention.Stats) {
	current := prometheus.NewRegistry()
	add := promauto.With(current)
	add.NewGauge(prometheus.GaugeOpts{Name: "paddock_sandboxes", Help: "Sandboxes that exist on the node."}).Set(float64(sandboxes))
	add.NewGauge(prometheus.GaugeOpts{
		Name: "paddock_records_kept_bytes", Help: "Size of the records that have outlived their allocations.",
	}).Set(float64(stats.KeptBytes))
	full := add.NewGaugeVec(prometheus.GaugeOpts{
		Name: "paddock_records_full", Help: "1 while a namespace starts nothing, because its records take more than max_size.",
	}, []string{"namespace"})
	for namespace, isFull := range stats.Full {
		gauge := full.WithLabelValues(namespace)
		if isFull {
			gauge.Set(1)
		}
	}
	pending := add.NewGaugeVec(prometheus.GaugeOpts{
		Name: "paddock_records_pending", Help: "Records that a sink lacks some of, those of running tasks included.",
	}, []string{"sink"})
	failures := add.NewCounterVec(prometheus.CounterOpts{
		Name: "paddock_record_delivery_failures_total", Help: "Failed attempts to hand a record to a sink.",
	}, []string{"sink"})
	for sink, n := range stats.Pending {
		pending.WithLabelValues(sink).Set(float64(n))
		failures.WithLabelValues(sink).Add(float64(stats.Failures[sink]))
	}
	promhttp.HandlerFor(prometheus.Gatherers{m.registry, current}, promhttp.HandlerOpts{}).ServeHTTP(w, r)
}
