package gateway

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"sync"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A savedState is what the programs in a sandbox may have cached of its gateway, and so
// what the gateway of a clone must keep. It grants nothing, and holds no credential.
type savedState struct {
	Version int         `json:"version"`
	CA      []byte      `json:"ca"`
	Key     []byte      `json:"key"`
	Hosts   []plan.Host `json:"hosts"` // in the order of their addresses
	// Sent is for the supervisor of a sandbox that moves. Every gateway counts from zero.
	Sent int64 `json:"sent,omitempty"`
}

const stateVersion = 1

// loadState returns the CA and the names to start with, which are new unless the
// supervisor has a saved state.
func loadState(ctx context.Context, supervisor *wire.Client) (*authority, []plan.Host, error) {
	// The answer comes only with a task, so the CA that most tasks need is made meanwhile.
	fresh := sync.OnceValues(freshAuthority)
	go func() { _, _ = fresh() }()
	text, err := fetch(ctx, supervisor, proto.OpLoadState)
	if err != nil {
		return nil, nil, err
	}
	if len(text) == 0 {
		a, err := fresh()
		return a, nil, err
	}
	var saved savedState
	if err := versioned.Decode(text, stateVersion, &saved); errors.Is(err, versioned.ErrNewer) {
		return nil, nil, err
	} else if err != nil { // which could quote the key
		return nil, nil, errors.New("the snapshot's is damaged")
	}
	key, err := x509.ParseECPrivateKey(saved.Key)
	if err != nil {
		return nil, nil, err
	}
	a, err := newAuthority(key)
	if err == nil && saved.CA != nil { // a node that shares snapshots gives a new sandbox only a key
		a.cert, err = x509.ParseCertificate(saved.CA)
	}
	return a, saved.Hosts, err
}

func freshAuthority() (*authority, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	return newAuthority(key)
}

// serveStateSaves sends the state each time that the supervisor asks for it.
func (g *gateway) serveStateSaves(ctx context.Context) {
	for {
		_, stream, err := proto.OpSaveState.Open(ctx, g.supervisor, wire.None{})
		if err != nil {
			return
		}
		_ = g.writeState(stream.Writer(wire.Stdout)) // the supervisor notices a state that is cut short
		_ = stream.Close()
	}
}

func (g *gateway) writeState(w io.WriteCloser) error {
	key, err := x509.MarshalECPrivateKey(g.ca.key)
	if err != nil {
		return err
	}
	g.names.mu.Lock()
	saved := savedState{Version: stateVersion, CA: g.ca.cert.Raw, Key: key, Hosts: slices.Clone(g.names.hosts), Sent: g.sent.Load()}
	g.names.mu.Unlock()
	if err := json.NewEncoder(w).Encode(saved); err != nil {
		return err
	}
	return w.Close()
}
