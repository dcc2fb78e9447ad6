package record

import (
	"strings"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// upgrade completes an event from a log that was written before denials had codes. It
// restores the one code that a reader acts on, from the sentence that such logs have.
func (e *Event) upgrade() {
	if e.Type == TypeNet && e.Verdict == Deny && e.Code == "" && strings.HasPrefix(e.Reason, e.Endpoint()+" is not in the allow list") {
		e.Code = plan.DenyNotAllowed
	}
}
