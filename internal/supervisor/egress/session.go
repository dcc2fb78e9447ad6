package egress

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A session is one use of a credential that is not for HTTP: a connection on which the gateway
// logs in for the workload. Each protocol has an operation whose handler begins with
// [gatewayHandler.admitSession], and which gives the gateway proofs and signatures but not the secret.
type session struct {
	*gatewayHandler
	credential plan.Credential
	secret     string
	// event is of type login, and names the target and the credential. The handler logs it.
	event record.Event
}

// admitSession judges a new session, counts it as one of its credential's requests, and reads the
// secret. It records any error, which is fit to show the workload. A denial has the code [wire.Denied].
func (h *gatewayHandler) admitSession(ctx context.Context, target gateway.Target, protocol plan.Protocol) (*session, error) {
	s := &session{gatewayHandler: h}
	err := s.admit(ctx, target, protocol)
	if d, ok := errors.AsType[denial](err); ok {
		h.recordDenial(ctx, s.event, d)
		return nil, wire.Denied.Wrap(err)
	}
	s.event.Type = record.TypeLogin
	if err != nil {
		return nil, s.fail(ctx, err)
	}
	return s, nil
}

func (s *session) admit(ctx context.Context, target gateway.Target, protocol plan.Protocol) (err error) {
	s.event, err = netEvent(target)
	if err != nil {
		return err
	}
	if err := enforce(s.Access.get().Connect(target)); err != nil {
		return err
	}
	s.credential, _ = s.Plan.CredentialFor(target.Host, target.Port)
	if s.credential.Protocol != protocol {
		return denyf(plan.DenyGatewayFault, "the gateway asked to log in to %s, which has no credential for protocol %q", target, protocol)
	}
	s.event.Credential = s.credential.Name
	if protocol == plan.ProtocolHTTP { // a handshake with its certificate, after which each request is counted
		s.secret, err = s.Secret(ctx, s.credential.CertificateName())
		return err
	}

	if !s.Budgets.calls.TryAcquire(1) {
		return wire.Ended.Errorf("the sandbox has ended")
	}
	defer s.Budgets.calls.Release(1)
	budget := s.Budgets.byCredential[s.credential.Name]
	if err := budget.checkRate(); err != nil {
		return err
	}
	reserved, err := budget.reserve(ctx, gateway.Request{}, func() {})
	if err != nil {
		return err
	}
	s.secret, err = s.Secret(ctx, s.credential.Name)
	if err != nil {
		reserved.cancel()
		return err
	}
	reserved.settle(0)
	return nil
}

// fail records that the session cannot begin through no fault of the workload's, and returns the error to show it.
func (s *session) fail(ctx context.Context, cause error) error {
	err := fmt.Errorf("credential %q is not available: %w", s.credential.Name, cause)
	s.event.Fault, s.event.Reason = ctx.Err() == nil, err.Error()
	s.sanitizeAndLog(s.event)
	return err
}

// maxCACert keeps a credential's authorities within one message to the gateway.
const maxCACert = 512 * plan.KiB

// readCACert returns the PEM certificates of a credential's own authorities, or nil if it has none.
func readCACert(c plan.Credential) ([]byte, error) {
	if c.CACert == "" {
		return nil, nil
	}
	file, err := os.ReadFile(c.CACert)
	if err != nil {
		return nil, fmt.Errorf("read ca_cert: %w", err)
	}
	roots := pemcert.Only(file)
	if len(roots) == 0 || plan.Size(len(roots)) > maxCACert {
		return nil, fmt.Errorf("ca_cert must hold PEM certificates, and at most %s of them: check %s", maxCACert, c.CACert)
	}
	return roots, nil
}
