package egress

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/cancelkey"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// userCheckInterval is how often an open session's secret is asked for, which also renews its lease.
const userCheckInterval = time.Second

var errFinished = errors.New("the session has ended with no statement running")

// A postgresSession is the supervisor's side of [gateway.OpPostgres].
type postgresSession struct {
	*session
	stream *wire.Stream
}

func (h *gatewayHandler) servePostgres(ctx context.Context, login gateway.PostgresLogin, stream *wire.Stream) error {
	admitted, err := h.admitSession(ctx, login.Target, plan.ProtocolPostgres)
	if err != nil {
		return err
	}
	s := postgresSession{admitted, stream}
	user, password, _ := strings.Cut(s.secret, ":") // the broker has checked it
	s.event.User, s.event.Database = user, login.Database
	if v := s.credential.Connect(login.Database); !v.Allow {
		s.event.Type = record.TypeNet
		err := enforce(v)
		h.recordDenial(ctx, s.event, denial{code: v.Code, reason: err.Error()})
		return wire.Denied.Wrap(err)
	}
	roots, err := readCACert(s.credential)
	if err != nil {
		return s.fail(ctx, err)
	}

	backend, err := s.logIn(gateway.PostgresGrant{User: user, Roots: roots}, password)
	if err != nil {
		s.event.Reason = err.Error()
		h.sanitizeAndLog(s.event)
		return err
	}
	key, err := s.cancelKey(ctx, login.Target, backend)
	if err != nil {
		return s.fail(ctx, err)
	}
	removeKey, err := key.Store(h.CancelKeys)
	if err != nil {
		return s.fail(ctx, fmt.Errorf("store the key to cancel its statements: %w", err))
	}
	s.event.Backend, s.event.Result = backend.Backend, record.OK
	h.sanitizeAndLog(s.event)

	if !h.Budgets.calls.TryAcquire(1) { // so that the supervisor stays until it has cancelled
		removeKey()
		return wire.Ended.Errorf("the sandbox has ended")
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	go func() { end(s.recordSteps()) }()
	err = s.watchUser(ctx, user)
	finished := errors.Is(context.Cause(ctx), errFinished)
	go func() { // while the gateway is told of the end
		defer h.Budgets.calls.Release(1)
		defer removeKey()
		if finished {
			return
		}
		if err := key.Cancel(context.WithoutCancel(ctx)); err != nil {
			s.logEnd(err.Error())
		}
	}()
	return err
}

// exchange sends the gateway a message, and returns its next step.
func (s postgresSession) exchange(message any) (step gateway.PostgresStep, err error) {
	if s.stream.Send(message) != nil || s.stream.Receive(&step) != nil {
		return step, errors.New("the connection was closed")
	}
	if step.Failure != "" {
		return step, errors.New(step.Failure)
	}
	return step, nil
}

// logIn takes the gateway through SCRAM, and returns the last step, which names the server's process.
func (s postgresSession) logIn(grant gateway.PostgresGrant, password string) (gateway.PostgresStep, error) {
	step, err := s.exchange(grant)
	if err != nil {
		return step, err
	}
	client := newSCRAMClient(password, step.Binding, step.Bound)
	step, err = s.exchange(gateway.PostgresAnswer{SCRAM: client.header + client.hello()})
	if err != nil {
		return step, err
	}
	proof, err := client.prove(step.SCRAM)
	if err != nil {
		return step, err
	}
	step, err = s.exchange(gateway.PostgresAnswer{SCRAM: proof})
	if err != nil {
		return step, err
	}
	if err := client.verify(step.SCRAM); err != nil {
		return step, err
	}
	return s.exchange(gateway.PostgresAnswer{})
}

// recordSteps records the statements and errors of the session, until the gateway ends it.
func (s postgresSession) recordSteps() error {
	for {
		step, err := s.exchange(gateway.PostgresAnswer{})
		if err != nil {
			return err
		}
		if step.Finished {
			return errFinished
		}
		event := s.event
		event.Type, event.Result = record.TypeStatement, printable(step.State, len("42601"))
		if step.State != "" {
			s.sanitizeAndLog(event)
		}
		for _, statement := range step.Statements {
			event.Statement = printable(statement.Text, gateway.MaxStatement)
			event.Truncated = statement.Truncated || len(statement.Text) > gateway.MaxStatement
			s.sanitizeAndLog(event)
		}
	}
}

// watchUser returns when ctx ends, or with the reason why the session must. A new password for the
// same user is none, and nor is an outage of Vault that is short enough for a leader election.
func (s postgresSession) watchUser(ctx context.Context, user string) error {
	confirmed := time.Now()
	for tick := time.Tick(userCheckInterval); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
		secret, err := s.Secret(ctx, s.credential.Name)
		switch {
		case err == nil && strings.HasPrefix(secret, user+":"):
			confirmed = time.Now()
			continue
		case ctx.Err() != nil, vault.IsOutage(err) && time.Since(confirmed) < vault.StartTimeout:
			continue
		case err == nil:
			err = fmt.Errorf("credential %q has another user now, as when a lease has ended or was revoked; connect again", s.credential.Name)
		}
		s.logEnd("ended a session: " + err.Error())
		return fmt.Errorf("the session has ended: %w", err)
	}
}

// logEnd records something about the session's end.
func (s postgresSession) logEnd(what string) {
	event := s.event
	event.Type, event.Result, event.Reason = record.TypeCredential, "", what
	s.sanitizeAndLog(event)
}

// cancelKey returns what stops a session's statements, by the route that the gateway has taken.
// The gateway may be dead, frozen or cut off by the time that is needed.
func (s postgresSession) cancelKey(ctx context.Context, target gateway.Target, backend gateway.PostgresStep) (cancelkey.Key, error) {
	if len(backend.CancelKey) > cancelkey.MaxSecret { // which bounds what a gateway can have the supervisor send
		return cancelkey.Key{}, errors.New("the server's key to cancel statements is too long")
	}
	route, err := s.route(ctx, target)
	key := cancelkey.Key{Credential: s.credential.Name, Backend: backend.Backend, Secret: backend.CancelKey, Server: target.String(), Addrs: route.Addrs}
	if route.Proxy != nil {
		key.Proxied, key.ProxyAuthorization = true, route.Proxy.Authorization
	}
	if s.Network != nil {
		key.Network = s.Network.Name()
	}
	return key, err
}
