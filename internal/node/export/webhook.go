package export

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// webhookTimeout is how long one attempt may take.
	webhookTimeout = 10 * time.Second
	// webhookPatience is the age at which an event is no longer sent. So it also keeps a new
	// webhook from being told of every record that the node has.
	webhookPatience = time.Hour
	// minSecretBytes is the least that Standard Webhooks permits.
	minSecretBytes = 24
)

// WebhookConfig is the plugin's webhook block.
type WebhookConfig struct {
	URL string `hcl:"url"`
	// SecretFile has a key a line, in base64. Each signs every message, so that keys can be rotated.
	SecretFile string `hcl:"secret_file"`
	// Events are the topics to send. All are sent if it is empty.
	Events []string `hcl:"events,optional"`
}

// The topics of a webhook.
const (
	topicRequest  = "request"
	topicApproval = "approval"
	topicTripwire = "tripwire"
	topicBudget   = "budget"
)

var budgetCodes = []plan.DenialCode{
	plan.DenyTokenBudget, plan.DenySharedBudget, plan.DenyBatchBudget, plan.DenyRequestBudget, plan.DenyConnectionBudget, plan.DenyBytesBudget,
}

// Webhook posts the events that need a person, at least once, signed as Standard Webhooks says.
// It sends nothing that is not in the record.
type Webhook struct {
	config WebhookConfig
	server *endpoint
	now    func() time.Time

	mu sync.Mutex
	// sent has the IDs of the messages about budgets, by sandbox, since such a denial repeats.
	sent map[string][]string
}

// NewWebhook checks the configuration, and touches no file or server.
func NewWebhook(config WebhookConfig, extraRoots func() ([]byte, error)) (*Webhook, error) {
	server, err := newEndpoint(config.URL, extraRoots)
	if err != nil {
		return nil, err
	}
	if strings.HasSuffix(strings.TrimSpace(config.URL), "/") { // a receiver may redirect to the path with it
		server.url = server.url.JoinPath("/")
	}
	if config.SecretFile == "" {
		return nil, errors.New("secret_file must name a file with the output of `openssl rand -base64 32`")
	}
	topics := []string{topicRequest, topicApproval, topicTripwire, topicBudget}
	for _, topic := range config.Events {
		if !slices.Contains(topics, topic) {
			return nil, fmt.Errorf("events: %.64q is not one of %s", topic, strings.Join(topics, ", "))
		}
	}
	if len(config.Events) == 0 {
		config.Events = topics
	}
	return &Webhook{config: config, server: server, now: time.Now, sent: map[string][]string{}}, nil
}

// Name implements [retention.Sink].
func (*Webhook) Name() string { return "webhook" }

// Keeps implements [retention.Sink].
func (*Webhook) Keeps() retention.Coverage { return retention.Nothing }

// A message is the body of one request.
type message struct {
	Type      string    `json:"type"`
	Timestamp time.Time `json:"timestamp"`
	Data      struct {
		Node      string `json:"node"`
		Namespace string `json:"namespace"`
		Job       string `json:"job"`
		Alloc     string `json:"alloc"`
		Task      string `json:"task"`
		Sandbox   string `json:"sandbox"`
		// Summary and Event may quote the workload.
		Summary string       `json:"summary"`
		Event   record.Event `json:"event"`
	} `json:"data"`
}

// classify returns an event's topic and what happened, or nothing if no webhook wants it.
func classify(e record.Event) (topic, what string) {
	decision := map[string]string{"": "waiting", record.Allow: "allowed", record.Deny: "denied"}[e.Verdict]
	switch {
	case e.Type == record.TypeHostRequest:
		return topicRequest, decision
	case e.Type == record.TypeApproval:
		return topicApproval, decision
	case e.Type == record.TypeTripwire:
		return topicTripwire, "tripped"
	case e.Verdict == record.Deny && slices.Contains(budgetCodes, e.Code):
		return topicBudget, "exhausted"
	}
	return "", ""
}

// Deliver sends a record's events in order, and stops at one that is worth another attempt.
// Those of its verifier and grader come last.
func (w *Webhook) Deliver(ctx context.Context, entry retention.Entry, at *record.Cursor, final bool) error {
	var refusals []error
	sendLog := func(part string, from *record.Cursor) error {
		dir := filepath.Join(entry.Dir, part)
		log, err := os.Stat(filepath.Join(dir, record.AuditFile))
		if err == nil && w.isStale(log.ModTime()) || err != nil && part != "" {
			return nil
		}
		return from.Advance(record.Dir(dir), func(e record.Event, _ []byte) error {
			status, err := w.send(ctx, entry, part, e)
			if status == http.StatusBadRequest || status == http.StatusRequestEntityTooLarge || status == http.StatusUnprocessableEntity {
				refusals, err = append(refusals, err), nil // it would be refused every time
			}
			return err
		})
	}
	err := sendLog("", at)
	for _, part := range []string{record.VerifierDir, record.GraderDir} {
		if err == nil && final {
			err = sendLog(part, new(record.Cursor))
		}
	}
	if err == nil && final {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.sent, entry.ID)
	}
	return errors.Join(append(refusals, err)...)
}

func (w *Webhook) isStale(t time.Time) bool { return w.now().Sub(t) > webhookPatience }

// send posts an event, if it is wanted. Part is the directory of its log within the record. The status is zero if there was no reply.
func (w *Webhook) send(ctx context.Context, entry retention.Entry, part string, e record.Event) (status int, err error) {
	topic, what := classify(e)
	if !slices.Contains(w.config.Events, topic) || w.isStale(e.Time) {
		return 0, nil
	}
	occasion := strconv.FormatUint(e.Seq, 10)
	if topic == topicBudget { // a shared budget can run out again in a long task
		occasion = fmt.Sprint(e.Code, " ", e.Credential, " ", e.Time.Truncate(time.Hour).Unix())
	}
	id := fmt.Sprintf("msg_%.16x", sha256.Sum256([]byte(entry.ID+part+" "+occasion)))
	if part != "" {
		e.By = "the " + part
	}
	w.mu.Lock()
	isRepeat := slices.Contains(w.sent[entry.ID], id)
	w.mu.Unlock()
	if isRepeat {
		return 0, nil
	}

	m := message{Type: topic + "." + what, Timestamp: e.Time}
	m.Data.Node, _ = os.Hostname() // the allocation tells too
	m.Data.Namespace, m.Data.Job, m.Data.Alloc, m.Data.Task, m.Data.Sandbox = entry.Namespace, entry.Job, entry.Alloc, entry.Task, entry.ID
	m.Data.Summary, m.Data.Event = e.Summary(), e
	status, err = w.post(ctx, id, m)
	if err != nil {
		return status, fmt.Errorf("event %d: %w", e.Seq, err)
	}
	if topic == topicBudget {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.sent[entry.ID] = append(w.sent[entry.ID], id)
	}
	return status, nil
}

func (w *Webhook) post(ctx context.Context, id string, m message) (status int, err error) {
	keys, err := w.keys()
	if err != nil {
		return 0, fmt.Errorf("records.webhook.secret_file: %w", err)
	}
	encoded, err := json.Marshal(m)
	if err != nil {
		return 0, err
	}
	body, timestamp := printable.JSON(encoded), strconv.FormatInt(w.now().Unix(), 10)
	ctx, cancel := context.WithTimeout(ctx, webhookTimeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, w.server.url.String(), bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("Webhook-Id", id)
	req.Header.Set("Webhook-Timestamp", timestamp)
	req.Header.Set("Webhook-Signature", signatures(keys, id, timestamp, body))
	return w.server.send(req, func([]byte) string { return "from the receiver" })
}

func signatures(keys [][]byte, id, timestamp string, body []byte) string {
	var all []string
	for _, key := range keys {
		mac := hmac.New(sha256.New, key)
		fmt.Fprintf(mac, "%s.%s.%s", id, timestamp, body)
		all = append(all, "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)))
	}
	return strings.Join(all, " ")
}

// keys never quotes the file.
func (w *Webhook) keys() (keys [][]byte, err error) {
	lines, err := settingLines(w.config.SecretFile)
	if err != nil {
		return nil, err
	}
	if len(lines) == 0 {
		return nil, errors.New("it has no key; make one with `openssl rand -base64 32`")
	}
	for i, line := range lines {
		key, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(line, "whsec_"))
		if err != nil || len(key) < minSecretBytes {
			return nil, fmt.Errorf("key %d is not at least %d bytes in base64; make one with `openssl rand -base64 32`", i+1, minSecretBytes)
		}
		keys = append(keys, key)
	}
	return keys, nil
}
