package approval

import (
	"context"
	"crypto/ed25519"
	"encoding/json"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newKey() ssh.Signer {
	_, key, err := ed25519.GenerateKey(nil)
	return must(ssh.NewSignerFromKey(must(key, err)))
}

var (
	alice   = newKey()
	rule    = plan.Approval{Approvers: map[string]string{"alice": string(ssh.MarshalAuthorizedKey(alice.PublicKey()))}, Timeout: time.Hour}
	release = control.ApprovalRequest{Methods: []string{"POST"}, URL: "https://api.test/releases", Body: []byte("v1")}
)

func wantError(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Errorf("got %v, want an error with %q", err, phrase)
	}
}

func TestADecisionIsForOneRequest(t *testing.T) {
	var queue Queue
	first, twin := must(queue.Submit(release, rule)), must(queue.Submit(release, rule))
	var shown control.ApprovalRequest // as it reaches an approver
	must(0, json.Unmarshal(must(json.Marshal(queue.Waiting()[0])), &shown))
	approval := must(shown.Decide(true, alice))

	harmless := shown
	harmless.Body = []byte("nothing")
	deceived, flipped, moved := must(harmless.Decide(true, alice)), must(shown.Decide(false, alice)), approval
	deceived.ID, flipped.Approve, moved.ID = first.ID(), true, twin.ID()
	for _, forged := range []control.ApprovalDecision{deceived, flipped, moved, must(shown.Decide(true, newKey())), {ID: first.ID(), Approve: true}} {
		wantError(t, queue.Decide(forged), "not signed by an approver")
	}

	must(0, queue.Decide(approval))
	if outcome := first.Wait(t.Context()); !outcome.Approved || outcome.Approver != "alice" {
		t.Errorf("got %+v", outcome)
	}
	wantError(t, queue.Decide(approval), "may have been decided")
	if waiting := queue.Waiting(); len(waiting) != 1 || waiting[0].ID() != twin.ID() {
		t.Errorf("%+v are waiting", waiting)
	}
}

func TestSilenceDenies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var queue Queue
		ticket := must(queue.Submit(release, rule))
		if outcome := ticket.Wait(t.Context()); outcome.Approved || outcome.Reason != "nobody decided within 1h0m0s" {
			t.Errorf("got %+v", outcome)
		}
		wantError(t, queue.Decide(must(ticket.Decide(true, alice))), "run out of time")
	})
}

func TestAWorkloadCannotFloodApprovers(t *testing.T) {
	var crowded, pestered Queue
	for range maxWaiting {
		must(crowded.Submit(release, rule))
	}
	_, err := crowded.Submit(release, rule)
	wantError(t, err, "16 requests are waiting")

	gone, leave := context.WithCancel(t.Context())
	leave()
	for range maxAsked {
		must(pestered.Submit(release, rule)).Wait(gone)
	}
	_, err = pestered.Submit(release, rule)
	wantError(t, err, "1000 times")
}
