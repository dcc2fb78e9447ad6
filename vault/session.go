package vault

import (
	"context"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/vault/api"
	"golang.org/x/sync/semaphore"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	defaultMount = "jwt-paddock"
	// maxTokenTTL is the most that we ask for at a time, whatever the role
	// offers. It is how long a token outlives a host that crashed.
	maxTokenTTL = 5 * time.Minute
	// retryPause is the longest wait after a failure to refresh the token.
	retryPause = 5 * time.Second
)

// markedClaims maps the marks in a path to the claims that they stand for. The job
// of a dispatched or periodic task is its parent.
var markedClaims = map[string]string{plan.NamespaceMark: "nomad_namespace", plan.JobMark: "nomad_job_id"}

const segmentCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

// A session is a client with a token that works: the caller's own, or one that
// it logs in for and then keeps alive.
type session struct {
	config      Config
	identity    *Identity // nil with the caller's token
	mount, role string
	report      func(TokenEvent)
	accessor    atomic.Pointer[string]
	suspended   atomic.Bool // while it may have no token
	stop        context.CancelFunc
	refresher   sync.WaitGroup

	// lock is held for each exchange with Vault, so that a token is never
	// replaced and revoked under a read.
	lock    *semaphore.Weighted
	client  *api.Client
	ttl     time.Duration  // what a renewal should give
	granted time.Duration  // what the last login or renewal gave
	longest time.Duration  // the most that Vault has given any token at a time
	claims  map[string]any // of the identity that Vault last accepted
	leases  []string       // issued to the current token
	retired []token        // replaced, and left to expire with their leases
	closed  bool
}

func openSession(ctx context.Context, config Config, role string, report func(TokenEvent)) (*session, error) {
	client, err := newClient(config)
	if err != nil {
		return nil, err
	}
	s := &session{
		config:   config.withCallersSettings(),
		identity: config.Identity,
		mount:    config.mount(),
		role:     role,
		report:   report,
		stop:     func() {},
		lock:     semaphore.NewWeighted(1),
		client:   client,
	}
	if s.identity == nil {
		return s, useCallersToken(client)
	}
	if err := s.login(ctx); err != nil {
		s.disconnect()
		return nil, err
	}
	ctx, s.stop = context.WithCancel(context.WithoutCancel(ctx))
	first := s.granted / 2
	s.refresher.Go(func() { s.keepAlive(ctx, first) })
	return s, nil
}

// login gets a new token, and retires the one that it replaces.
func (s *session) login(ctx context.Context) error {
	auth, err := s.authenticate(ctx)
	if err != nil {
		return err
	}
	if auth.Accessor == "" {
		return fmt.Errorf("role %q gives batch tokens, which cannot be revoked: the Vault admin must set token_type=service", s.role)
	}
	ctx = context.WithoutCancel(ctx)
	s.retire(ctx)
	s.client.SetToken(auth.ClientToken)
	s.accessor.Store(&auth.Accessor)
	s.writeJournal()
	s.report(TokenEvent{Accessor: auth.Accessor})
	s.granted = max(time.Duration(auth.LeaseDuration), 1) * time.Second
	s.ttl, s.longest = min(s.granted, maxTokenTTL), max(s.longest, s.granted)
	if s.granted > s.ttl {
		s.granted = s.ttl
		_ = s.renew(ctx) // shortens it; after a failure the next renewal does
	}
	return nil
}

func (s *session) authenticate(ctx context.Context) (*api.SecretAuth, error) {
	jwt, err := s.identity.jwt(ctx)
	if err != nil {
		return nil, err
	}
	auth, err := s.postLogin(ctx, jwt)
	if hasStatus(err, http.StatusBadRequest) && sleep(ctx, rereadPause) == nil {
		// A file cut short within the signature passes for a JWT.
		if again, _ := s.identity.jwt(ctx); again != "" && again != jwt {
			auth, err = s.postLogin(ctx, again)
		}
	}
	switch {
	case hasStatus(err, http.StatusBadRequest):
		err = fmt.Errorf("%w. The role must exist and accept the identity's audience and namespace %q", err, s.identity.Namespace)
	case hasStatus(err, http.StatusForbidden), hasStatus(err, http.StatusNotFound):
		err = fmt.Errorf("%w. A JWT auth method must be enabled there, and the role must accept this node's address", err)
	}
	if err != nil {
		return nil, fmt.Errorf("log in to Vault at auth/%s as role %q: %w", s.mount, s.role, err)
	}
	return auth, nil
}

func (s *session) postLogin(ctx context.Context, jwt string) (*api.SecretAuth, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	reply, err := s.client.Logical().WriteWithContext(withIssuing(ctx),
		path.Join("auth", s.mount, "login"), map[string]any{"role": s.role, "jwt": jwt})
	if err != nil {
		return nil, sanitize(err, jwt, s.client.Token())
	}
	if reply == nil || reply.Auth == nil || reply.Auth.ClientToken == "" {
		return nil, errNotVault
	}
	s.claims, _ = claimsOf(jwt) // they have been read before
	return reply.Auth, nil
}

func (s *session) renew(ctx context.Context) error {
	reply, err := s.client.Auth().Token().RenewSelfWithContext(ctx, int(s.ttl.Seconds()))
	if err != nil {
		return sanitize(err, s.client.Token())
	}
	if reply == nil || reply.Auth == nil {
		return errNotVault
	}
	s.granted = min(time.Duration(reply.Auth.LeaseDuration)*time.Second, s.ttl)
	return nil
}

// keepAlive refreshes the token until ctx ends. Its failures go unreported: if one
// lasts until the token expires, the next read meets it too and says so.
func (s *session) keepAlive(ctx context.Context, wait time.Duration) {
	for sleep(ctx, wait) == nil {
		if err := s.lock.Acquire(ctx, 1); err != nil {
			return
		}
		if s.suspended.Load() {
			s.lock.Release(1)
			continue
		}
		err := s.renew(ctx)
		// Near its maximum lifetime, a token is renewed for less than was asked. One that only
		// an outage kept from being renewed is not replaced, since its leases would go with it.
		if err != nil && !IsOutage(err) || s.granted < s.ttl*3/4 {
			err = s.login(ctx)
		}
		wait = s.granted / 2
		if err != nil {
			wait = min(s.ttl/8, retryPause)
		}
		s.lock.Release(1)
	}
}

// read returns the data at a path of Vault's API, or nil if there is none.
func (s *session) read(ctx context.Context, path string) (map[string]any, error) {
	reply, err := s.call(ctx, func(vault *api.Logical) (*api.Secret, error) { return vault.ReadWithContext(ctx, path) })
	if reply == nil {
		return nil, err
	}
	return reply.Data, nil
}

// call makes a request with a token that works, and notes any lease in the reply.
func (s *session) call(ctx context.Context, request func(*api.Logical) (*api.Secret, error)) (*api.Secret, error) {
	if err := s.lock.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.lock.Release(1)
	if s.closed {
		return nil, errClosed
	}
	if err := s.ensureToken(ctx); err != nil {
		return nil, err
	}
	reply, err := request(s.client.Logical())
	// The token may have expired while Vault was sealed or out of reach.
	expired := false
	if s.identity != nil && hasStatus(sanitize(err), http.StatusForbidden) {
		expired = hasStatus(s.renew(ctx), http.StatusForbidden)
	}
	if expired {
		if err := s.login(ctx); err != nil {
			return nil, err
		}
		reply, err = request(s.client.Logical())
	}
	if err != nil {
		return nil, sanitize(err, s.client.Token())
	}
	if reply != nil && reply.LeaseID != "" && !slices.Contains(s.leases, reply.LeaseID) {
		s.leases = append(s.leases, reply.LeaseID)
		s.writeJournal()
	}
	return reply, nil
}

// expand fills a path in from the identity, which Vault has verified by now.
func (s *session) expand(path string) (string, error) {
	_ = s.lock.Acquire(context.Background(), 1)
	defer s.lock.Release(1)
	segments := strings.Split(path, "/")
	for i, segment := range segments {
		claim, ok := markedClaims[segment]
		if !ok {
			continue
		}
		// Whoever submits a job chooses its ID, and may choose ../other.
		switch value, _ := s.claims[claim].(string); {
		case s.identity == nil:
			return "", fmt.Errorf("%s comes from a workload identity, which only a Nomad task has: write the path %q in full", segment, path)
		case strings.Trim(value, ".") == "" || strings.Trim(value, segmentCharacters) != "":
			return "", fmt.Errorf("%.100q cannot stand for %s in a Vault path: use only letters, digits, -, _ and . in that name", value, segment)
		default:
			segments[i] = value
		}
	}
	return strings.Join(segments, "/"), nil
}

// principal names whoever Vault's policies are applied to.
func (s *session) principal() string {
	if s.identity == nil {
		return "your token"
	}
	return fmt.Sprintf("role %q", s.role)
}

func (s *session) disconnect() { s.client.CloneConfig().HttpClient.CloseIdleConnections() }
