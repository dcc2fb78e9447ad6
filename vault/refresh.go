package vault

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// staleLock is how long a task must see one lock, with the store answering, before it takes
	// that over. It is longer than an exchange and the write after it, and needs no common clock.
	staleLock = issuerTimeout + 2*requestTimeout
	// lockPause is the wait between looks at a lock, and storePause that between attempts to store a refresh.
	lockPause  = 200 * time.Millisecond
	storePause = time.Second
)

// A sharedGrant serves the access tokens of a refresh token that many tasks may share.
//
// An issuer may replace the refresh token at each use, end the earlier access tokens, and revoke
// the whole grant if it sees a spent token again. So one task at a time refreshes, under a lock
// that it writes to the store, and the others take the access token from there. Writing the lock
// also proves that the store will take the new refresh token, before the old one is spent.
type sharedGrant struct {
	credential plan.Credential
	client     oauthClient
	terms      string
	journal    *issuedJournal
	session    *session
	pending    pendingDir
	staleAfter time.Duration

	store    *grantStore // nil until it is located
	token    accessToken
	rejected string
	// seen is another task's lock, which was there from seenFirst to seenLast.
	seen                string
	seenFirst, seenLast time.Time

	// storing goes on trying to store unstored, until stop is called.
	storing  sync.WaitGroup
	stop     context.CancelFunc
	mu       sync.Mutex
	unstored *refresh
}

func (b *Broker) newSharedGrant(c plan.Credential) *sharedGrant {
	return &sharedGrant{
		credential: c, client: oauthClient{*c.OAuth, b.issued.Outbound}, journal: b.issued, session: b.session, pending: b.pending, staleAfter: staleLock,
		terms: digest(fmt.Sprintf("%q %q %q %q", c.OAuth.TokenURL, c.OAuth.ClientID, c.OAuth.Scopes, c.OAuth.Params)), stop: func() {},
	}
}

func (s *sharedGrant) locate(ctx context.Context) error {
	store := grantStore{File: s.credential.FromFile, Pending: s.pending, session: s.session}
	if where := s.credential.Vault; where != nil {
		path, err := s.session.expand(where.Path)
		if err != nil {
			return err
		}
		kv := kvSecret{session: s.session, VaultSecret: plan.VaultSecret{Path: path}}
		if err := kv.locate(ctx); err != nil {
			return fmt.Errorf("read %s: %w", path, err)
		}
		if !kv.versioned {
			return fmt.Errorf("%s is not in a KV engine of version 2, without whose check-and-set two tasks could spend one refresh token: move it to one", path)
		}
		store.APIPath = kv.apiPath
		if err := s.session.lock.Acquire(ctx, 1); err != nil {
			return err
		}
		s.session.writeJournal() // which has none yet if the token is the caller's
		s.session.lock.Release(1)
	}
	s.store = &store
	s.journal.update(func() { s.journal.Grants = append(s.journal.Grants, store) })
	return nil
}

func (s *sharedGrant) read(ctx context.Context) (Secret, error) {
	if s.store == nil {
		if err := s.locate(ctx); err != nil {
			return Secret{}, err
		}
	}
	if err := s.flush(ctx); err != nil {
		return Secret{}, err
	}
	for {
		g, locked, err := s.lockIfDue(ctx)
		if err != nil {
			return Secret{}, err
		}
		token := s.usable(g)
		if locked {
			token, err = s.refresh(ctx, g)
		}
		if err != nil {
			return Secret{}, err
		}
		if token.isLive() {
			if !locked && token.Value != s.token.Value {
				s.journal.report(s.credential.Name, fmt.Sprintf("took the token that is shared in %s, which lasts %s", s.store, token.lifetime()))
			}
			s.token = token
			return newSecret("the token", token.Value)
		}
		if err := sleep(ctx, lockPause); err != nil {
			return Secret{}, err
		}
	}
}

// usable returns the grant's access token for this credential, which is zero if there is none.
func (s *sharedGrant) usable(g grant) accessToken {
	if token := g.Tokens[s.terms]; token.Value != s.rejected {
		return token
	}
	return accessToken{}
}

// lockIfDue reads the grant, and locks it if it needs a refresh that no other task is making.
func (s *sharedGrant) lockIfDue(ctx context.Context) (current grant, locked bool, err error) {
	var pending *refresh
	var refusal error
	err = s.store.update(ctx, func(g *grant) bool {
		current, locked, pending, refusal = *g, false, nil, nil
		if s.usable(*g).isFresh() {
			return false
		}
		pending, refusal = s.pending.find(g.refreshToken)
		if pending != nil || refusal != nil || !s.mayLock(g.Holder) {
			return false
		}
		refusal = s.checkNotSpentElsewhere(*g)
		if refusal != nil {
			return false
		}
		g.Holder, g.HolderAt, locked = s.journal.Holder+s.terms+rand.Text(), s.pending.owner(), true
		return true
	})
	switch {
	case err != nil:
		s.seen = "" // its holder may be waiting for the store too
		if locked && IsOutage(err) {
			s.finish(ctx, refresh{}) // the lock may have been written all the same
		}
		return current, false, err
	case pending != nil:
		return current, false, s.store.release(ctx, s.journal.Holder+s.terms, pending)
	case s.usable(current).isLive():
		return current, locked, nil
	}
	return current, locked, refusal
}

// checkNotSpentElsewhere keeps a task from taking over the stale lock of another host, which may
// have the new refresh token. To send the spent one could make the issuer revoke that too.
func (s *sharedGrant) checkNotSpentElsewhere(g grant) error {
	if g.Holder == "" || g.Reusable || g.HolderAt == s.pending.owner() {
		return nil
	}
	return fmt.Errorf("a refresh was cut short, and the new refresh token may be waiting in %s: run a task with this credential on that host, "+
		"which stores it. If that host is gone, remove the field %q from %s to try the old one", g.HolderAt, stateField, s.store)
}

// mayLock reports whether a grant's lock is free, our own or stale.
func (s *sharedGrant) mayLock(holder string) bool {
	now := time.Now()
	if holder != s.seen || now.Sub(s.seenLast) > requestTimeout {
		s.seen, s.seenFirst = holder, now
	}
	s.seenLast = now
	return holder == "" || strings.HasPrefix(holder, s.journal.Holder+s.terms) || now.Sub(s.seenFirst) > s.staleAfter
}

// refresh spends the refresh token of a grant that we have locked, and releases that.
func (s *sharedGrant) refresh(ctx context.Context, g grant) (accessToken, error) {
	r := refresh{Spent: digest(g.refreshToken), RefreshToken: g.refreshToken, Terms: s.terms, Token: s.usable(g)}
	reply, err := s.client.request(ctx, g.clientSecret, g.refreshToken)
	if reply != nil {
		r.RefreshToken = reply.RefreshToken // which is the old one if there is no new one
	}
	if err == nil {
		r.Token, err = newAccessToken(reply.AccessToken, reply.Expiry)
	}
	what := fmt.Sprintf("exchanged its refresh token at %s for a token that lasts %s", s.client.TokenURL, r.Token.lifetime())
	if r.RefreshToken != g.refreshToken {
		what += ", and a new refresh token"
		if err := s.pending.add(g.refreshToken, r); err != nil {
			what += fmt.Sprintf(", which is only in memory until it is stored (%v)", err)
		}
	}
	if err != nil {
		err = fmt.Errorf("exchange its refresh token at %s: %w", s.client.TokenURL, err)
		what = "could not " + err.Error()
	}
	s.journal.report(s.credential.Name, what)
	if isIssuerDown(err) && r.Token.isLive() {
		err = nil
	}
	s.finish(ctx, r)
	return r.Token, err
}

// finish stores a refresh and releases the lock, now or once the store answers again.
func (s *sharedGrant) finish(ctx context.Context, r refresh) {
	s.mu.Lock()
	s.unstored = &r
	s.mu.Unlock()
	ctx = context.WithoutCancel(ctx)
	if failure := s.flush(ctx); failure != nil {
		s.journal.report(s.credential.Name, "could not "+failure.Error())
		s.keepStoring(ctx)
	}
}

// flush stores the latest refresh, unless that is done.
func (s *sharedGrant) flush(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unstored == nil {
		return nil
	}
	if err := s.store.release(ctx, s.journal.Holder+s.terms, s.unstored); err != nil {
		return fmt.Errorf("store the refresh of credential %q, which this host keeps meanwhile: %w", s.credential.Name, err)
	}
	s.unstored = nil
	return nil
}

// keepStoring does not wait for the task's next request, by when another task may have taken the lock.
func (s *sharedGrant) keepStoring(ctx context.Context) {
	s.stop()
	ctx, s.stop = context.WithCancel(ctx)
	s.storing.Go(func() {
		for sleep(ctx, storePause) == nil {
			if err := s.flush(ctx); err == nil || errors.Is(err, errClosed) {
				return
			}
		}
	})
}

func (s *sharedGrant) reject() {
	if time.Since(s.token.Issued) >= minRejectedAge {
		s.rejected = s.token.Value
	}
}

func (s *sharedGrant) end(ctx context.Context) error {
	// An election of Vault's leader passes sooner than the next task may come to this host.
	patience := time.AfterFunc(revokeTimeout, s.stop)
	defer patience.Stop()
	s.storing.Wait()
	s.token = accessToken{}
	return s.flush(ctx)
}
