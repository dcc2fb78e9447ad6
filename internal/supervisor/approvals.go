package supervisor

import (
	"context"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

func (s *supervisor) serveApprovals(mux wire.Mux) {
	control.Approvals.Handle(mux, func(context.Context, wire.None) ([]control.ApprovalRequest, error) {
		return s.desk.Waiting(), nil
	})
	control.Decide.Handle(mux, func(_ context.Context, decision control.ApprovalDecision) (wire.None, error) {
		return wire.None{}, s.desk.Decide(decision)
	})
}

// taskName tells an approver who is asking.
func (s *supervisor) taskName() string {
	if id := s.Vault.Identity; id != nil {
		return fmt.Sprintf("task %q of allocation %s in namespace %s", id.Task, id.AllocID, id.Namespace)
	}
	return "sandbox " + s.ID
}

// announceApproval tells the task's owner that a request waits, or has stopped waiting.
func (s *supervisor) announceApproval(e record.Event) {
	line := "Approval " + e.Summary()
	if e.Verdict == "" {
		target := s.ID
		if id := s.Vault.Identity; id != nil {
			target = printable.Command([]string{"--nomad", "--task", id.Task, id.AllocID})
		}
		line += ". To see it: paddock approve " + target
	}
	s.notices.add(line)
}
