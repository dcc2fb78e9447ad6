package export

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// exampleKey is that of the example which the libraries of Standard Webhooks are tested with.
const exampleKey = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"

// A receiver answers with each of its statuses in turn, and then with 200.
type receiver struct {
	statuses           []int
	ids, types, bodies []string
}

func newReceiver(t *testing.T, events []string, statuses ...int) (*receiver, *Webhook) {
	r := &receiver{statuses: statuses}
	var hook *Webhook
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, id := must(io.ReadAll(req.Body)), req.Header.Get("Webhook-Id")
		if req.URL.Path != "/hook/" || req.Header.Get("Webhook-Signature") != signatures(must(hook.keys()), id, req.Header.Get("Webhook-Timestamp"), body) {
			t.Errorf("got %s with %v", req.URL, req.Header)
		}
		var m message
		must(0, json.Unmarshal(body, &m))
		r.ids, r.types, r.bodies = append(r.ids, id), append(r.types, m.Type), append(r.bodies, string(body))
		if len(r.statuses) > 0 {
			w.WriteHeader(r.statuses[0])
			r.statuses = r.statuses[1:]
		}
	}))
	t.Cleanup(server.Close)
	hook = must(NewWebhook(WebhookConfig{URL: server.URL + "/hook/", SecretFile: file(t, exampleKey+"\r\n"), Events: events}, noRoots))
	return r, hook
}

func notable() []record.Event {
	budget := record.Event{Type: record.TypeNet, Host: "api.test", Verdict: record.Deny, Code: plan.DenyTokenBudget, Credential: "model"}
	return []record.Event{
		{Type: record.TypeHostRequest, Host: "docs.test", Reason: "<script>\x1b[2J\u202e\", \"type\": \"forged\" ghp_" + strings.Repeat("a1", 18)},
		{Type: record.TypeNet, Host: "docs.test", Verdict: record.Deny, Code: plan.DenyNotAllowed},
		{Type: record.TypeApproval}, {Type: record.TypeApproval, Verdict: record.Deny}, budget, budget, {Type: record.TypeTripwire},
	}
}

func TestAWebhookIsSignedAsTheStandardsExampleIs(t *testing.T) {
	_, hook := newReceiver(t, nil)
	got := signatures(must(hook.keys()), "msg_p5jXN8AQM9LWM0D4loKWxJek", "1614265330", []byte(`{"test": 2432232314}`))
	if got != "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=" {
		t.Errorf("got %s", got)
	}
}

func TestAWebhookSendsWhatNeedsAPersonAsText(t *testing.T) {
	r, hook := newReceiver(t, nil)
	must(0, hook.Deliver(t.Context(), finished(t, notable()...), new(record.Cursor), true))
	if want := []string{"request.waiting", "approval.waiting", "approval.denied", "budget.exhausted", "tripwire.tripped"}; !slices.Equal(r.types, want) {
		t.Fatalf("got %q, want %q", r.types, want)
	}
	if body := r.bodies[0]; strings.ContainsAny(body, "<\x1b\u202e") || strings.Contains(body, "ghp_a1") || !strings.Contains(body, "script") {
		t.Errorf("got %s", body)
	}

	r, hook = newReceiver(t, []string{"tripwire"})
	must(0, hook.Deliver(t.Context(), finished(t, notable()...), new(record.Cursor), true))
	if len(r.types) != 1 {
		t.Errorf("got %q, want only the tripwire", r.types)
	}
}

func TestAWebhookSendsAVerifiersEvents(t *testing.T) {
	r, hook := newReceiver(t, nil)
	tripped := record.Event{Type: record.TypeTripwire}
	entry := finished(t, tripped)
	must(0, os.Rename(finished(t, tripped).Dir, filepath.Join(entry.Dir, record.VerifierDir)))
	must(0, hook.Deliver(t.Context(), entry, new(record.Cursor), true))
	if len(r.ids) != 2 || r.ids[0] == r.ids[1] || !strings.Contains(r.bodies[1], `"by":"the verifier"`) {
		t.Errorf("got %q", r.bodies)
	}
}

func TestAWebhookRetriesWithinLimits(t *testing.T) {
	r, hook := newReceiver(t, nil, http.StatusServiceUnavailable, http.StatusBadRequest, http.StatusFound)
	entry, at := finished(t, notable()...), new(record.Cursor)
	for range 2 {
		if err := hook.Deliver(t.Context(), entry, at, true); err == nil {
			t.Fatal("a failure counts as a delivery")
		}
	}
	if len(r.ids) != 3 || r.ids[0] != r.ids[1] || r.ids[1] == r.ids[2] {
		t.Errorf("got %q, want the first twice, and the next once the first was refused", r.ids)
	}
	hook.now = func() time.Time { return time.Now().Add(webhookPatience + time.Minute) }
	if err := hook.Deliver(t.Context(), entry, at, true); err != nil || len(r.ids) != 3 {
		t.Errorf("stale events gave %v, after %d requests", err, len(r.ids))
	}
}

func TestAWebhookIsNeverSentUnsigned(t *testing.T) {
	for _, content := range []string{"", "hunter2", "aHVudGVyMg=="} {
		r, hook := newReceiver(t, nil)
		hook.config.SecretFile = file(t, content)
		err := hook.Deliver(t.Context(), finished(t, notable()...), new(record.Cursor), true)
		if err == nil || len(r.ids) > 0 || content != "" && strings.Contains(err.Error(), content) {
			t.Errorf("%q: got %v, after %d requests", content, err, len(r.ids))
		}
	}
	if _, err := NewWebhook(WebhookConfig{URL: "https://hook.test", SecretFile: "/key", Events: []string{"budgets"}}, noRoots); err == nil {
		t.Error("an unknown topic is accepted")
	}
}
