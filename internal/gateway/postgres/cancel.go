package postgres

import (
	"context"
	"crypto/rand"
	"io"
	"sync"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Sessions holds a sandbox's open sessions, by the keys with which their clients cancel statements.
// Those are not the server's keys, which need no login and so would work from anywhere. Its zero
// value is ready for use.
type Sessions struct{ byKey sync.Map }

type cancelKey struct {
	backend uint32
	secret  string
}

// add returns the key for a session's client. It has the server's process ID, which notifications have too.
func (all *Sessions) add(s *session) (_ *pgproto3.BackendKeyData, forget func()) {
	secret := make([]byte, 4)
	_, _ = rand.Read(secret) // it never fails
	key := cancelKey{s.key.ProcessID, string(secret)}
	all.byKey.Store(key, s)
	return &pgproto3.BackendKeyData{ProcessID: key.backend, SecretKey: secret}, func() { all.byKey.Delete(key) }
}

// cancel passes a request on if it is for one of the sandbox's own sessions. The protocol has no
// answer to it, but clients wait for the end of the connection before they send another statement.
func (b *Broker) cancel(ctx context.Context, request *pgproto3.CancelRequest) {
	found, _ := b.Sessions.byKey.Load(cancelKey{request.ProcessID, string(request.SecretKey)})
	s, ok := found.(*session)
	if !ok || s.Target != b.Target {
		b.Deny(plan.DenyCredentialScope, "a request to cancel a statement has the key of no session that this task has open; only those can be cancelled")
		return
	}
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	server, err := s.connect(ctx)
	if err == nil && send(server, &pgproto3.CancelRequest{ProcessID: s.key.ProcessID, SecretKey: s.key.SecretKey}) == nil {
		_, _ = io.CopyN(io.Discard, server, 1)
	}
}
