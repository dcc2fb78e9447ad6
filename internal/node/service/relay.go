package service

import (
	"context"
	"io"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

// Relay serves the control stream to a remote caller, until either it or the
// supervisor hangs up. The policy judges each operation, and one that is not
// listed here is refused.
func (s *Service) Relay(ctx context.Context, box *sandbox.Sandbox, from io.Reader, to io.Writer) error {
	if err := s.Permit(box.Labels(), policy.Control); err != nil {
		return err
	}
	return box.Connect(func(supervisor *wire.Client) error {
		ServeStream(ctx, s.relayOperations(box, supervisor), from, to, supervisor.Done())
		return nil
	})
}

func (s *Service) relayOperations(box *sandbox.Sandbox, supervisor *wire.Client) wire.Mux {
	mayControl := func() error { return s.Permit(box.Labels(), policy.Control) }
	mayExec := func() error { return s.Permit(box.Labels(), policy.Control, policy.Exec) }
	mux := wire.Mux{}
	control.Started.Forward(mux, supervisor, mayControl)
	control.Stop.Forward(mux, supervisor, mayControl)
	control.Signal.Forward(mux, supervisor, mayControl)
	control.Usage.Forward(mux, supervisor, mayControl)
	control.AwaitNotice.Forward(mux, supervisor, mayControl)
	control.Approvals.Forward(mux, supervisor, mayControl)
	control.Decide.Forward(mux, supervisor, mayControl)
	control.Describe.Forward(mux, supervisor, mayControl)
	control.Amend.Handle(mux, func(ctx context.Context, a control.Amendment) (control.Description, error) {
		if err := s.permitAmendment(box.Manifest().Config, a); err != nil {
			return control.Description{}, err
		}
		return control.Amend.Call(ctx, supervisor, a)
	})
	control.ListSnapshots.Forward(mux, supervisor, mayControl)
	control.Exec.Forward(mux, supervisor, mayExec)
	control.Denials.Forward(mux, supervisor, mayExec)
	control.Pause.Forward(mux, supervisor, mayControl)
	control.SaveAndEnd.Forward(mux, supervisor, mayControl)
	control.Resume.Forward(mux, supervisor, mayControl)
	control.LeavePaused.Forward(mux, supervisor, mayControl)
	control.Reset.Forward(mux, supervisor, mayControl)
	control.LockImage.Forward(mux, supervisor, mayExec)
	interact.Forward(mux, supervisor, mayExec)
	control.Diff.Op().Forward(mux, supervisor, mayExec)
	control.Verify.Op().Forward(mux, supervisor, mayExec)
	control.HostRequests.Forward(mux, supervisor, mayControl)
	control.SetNetwork.Forward(mux, supervisor, mayControl)
	control.SetHeaders.Forward(mux, supervisor, mayExec) // since a command could send them
	s.shareSnapshots(mux, box, supervisor, mayExec)
	s.handleOrders(mux, supervisor)
	return mux
}

// permitAmendment checks the caller's access, and the condition that only the node can check.
func (s *Service) permitAmendment(config sandbox.Config, a control.Amendment) error {
	if a.IfPolicyCurrent {
		if rules, _ := s.source.Current(); rules == nil || rules.Hash() != config.Plan.PolicyHash {
			return wire.Denied.Errorf("the policy that decided the sandbox is no longer the node's")
		}
	}
	if a.ReplaceSaved { // as for removing any snapshot
		return s.Permit(config.Labels, policy.Control, policy.Exec)
	}
	return s.Permit(config.Labels, policy.Control)
}

// ServeStream answers calls on an exec stream until it ends, or done is closed.
func ServeStream(ctx context.Context, mux wire.Mux, from io.Reader, to io.Writer, done <-chan struct{}) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// Closing must interrupt a read, which the caller's own stream cannot do.
	requests, feed := io.Pipe()
	go func() {
		_, err := io.Copy(feed, from)
		feed.CloseWithError(err)
	}()
	go func() {
		select {
		case <-done:
			feed.Close()
		case <-ctx.Done():
		}
	}()
	mux.Serve(ctx, struct {
		io.ReadCloser
		io.Writer
	}{requests, to})
}
