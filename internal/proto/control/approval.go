package control

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// An ApprovalRequest is all that an approver is shown, and all that a decision is about.
type ApprovalRequest struct {
	// Nonce makes identical requests differ, so that a decision works only once.
	Nonce string `json:"nonce"`
	// Task says who asks, in the supervisor's words.
	Task       string    `json:"task"`
	Credential string    `json:"credential"`
	Approvers  []string  `json:"approvers"`
	Deadline   time.Time `json:"deadline"`

	// Methods are the request's own, and any that its headers ask for instead.
	Methods []string `json:"methods"`
	URL     string   `json:"url"`
	// Body is the start of the body. If Partial, the workload may send anything after it.
	Body    []byte `json:"body,omitempty"`
	Partial bool   `json:"partial,omitempty"`
}

func (r ApprovalRequest) digest() [sha256.Size]byte {
	text, _ := json.Marshal(r) // it has nothing that could fail
	return sha256.Sum256(text)
}

// ID names the request by its content, so whoever has read the request with some
// ID cannot be made to decide on another.
func (r ApprovalRequest) ID() string {
	digest := r.digest()
	return fmt.Sprintf("%x", digest[:10])
}

// An ApprovalDecision is an approver's answer to one request.
type ApprovalDecision struct {
	ID        string        `json:"id"`
	Approve   bool          `json:"approve"`
	Signature ssh.Signature `json:"signature"`
}

// statement is what gets signed. No SSH login or SSHSIG message starts as it does.
func (r ApprovalRequest) statement(approve bool) []byte {
	return fmt.Appendf(nil, "paddock approval 1\napprove=%t\nrequest=%x\n", approve, r.digest())
}

// Decide signs an answer to the request.
func (r ApprovalRequest) Decide(approve bool, key ssh.Signer) (ApprovalDecision, error) {
	signature, err := key.Sign(rand.Reader, r.statement(approve))
	if err != nil {
		return ApprovalDecision{}, fmt.Errorf("sign the decision: %w", err)
	}
	return ApprovalDecision{ID: r.ID(), Approve: approve, Signature: *signature}, nil
}

// Signer returns the name of the approver who made a decision, if one did.
func (r ApprovalRequest) Signer(d ApprovalDecision, approvers map[string]string) (string, bool) {
	for _, name := range r.Approvers {
		key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(approvers[name]))
		if err == nil && key.Verify(r.statement(d.Approve), &d.Signature) == nil {
			return name, true
		}
	}
	return "", false
}

// NotWaiting is the error for an ID that no waiting request has.
func NotWaiting(id string) error {
	return wire.NotFound.Errorf("no request %.64q is waiting: it may have been decided, or have run out of time", id)
}
