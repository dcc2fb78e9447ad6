package gateway

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"slices"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A legacy is what the programs in a sandbox may have cached of its gateway. It grants
// nothing, and holds no credential.
type legacy struct {
	Version int         `json:"version"`
	CA      []byte      `json:"ca"`
	Key     []byte      `json:"key"`
	Hosts   []plan.Host `json:"hosts"` // in the order of their addresses
}

const legacyVersion = 1

// inherit returns the CA and the names to start with, which are new unless the
// supervisor has a legacy.
func inherit(ctx context.Context, supervisor *wire.Client) (*authority, []plan.Host, error) {
	_, stream, err := proto.OpLoadState.Open(ctx, supervisor, wire.None{})
	if err != nil {
		return nil, nil, err
	}
	defer stream.Close()
	text, err := io.ReadAll(stream.Reader(wire.Stdout))
	if err != nil {
		return nil, nil, err
	}
	a, err := newAuthority()
	if err != nil || len(text) == 0 {
		return a, nil, err
	}

	var l legacy
	if err := versioned.Decode(text, legacyVersion, &l); errors.Is(err, versioned.ErrNewer) {
		return nil, nil, err
	} else if err != nil { // which could quote the key
		return nil, nil, errors.New("the snapshot's is damaged")
	}
	if a.key, err = x509.ParseECPrivateKey(l.Key); err == nil {
		a.cert, err = x509.ParseCertificate(l.CA)
	}
	return a, l.Hosts, err
}

func (g *gateway) bequeath(ctx context.Context) {
	for {
		_, stream, err := proto.OpSaveState.Open(ctx, g.supervisor, wire.None{})
		if err != nil {
			return
		}
		_ = g.writeLegacy(stream.Writer(wire.Stdout)) // the supervisor sees that it is not whole
		_ = stream.Close()
	}
}

func (g *gateway) writeLegacy(w io.WriteCloser) (err error) {
	g.names.mu.Lock()
	l := legacy{Version: legacyVersion, CA: g.ca.cert.Raw, Hosts: slices.Clone(g.names.hosts)}
	g.names.mu.Unlock()
	if l.Key, err = x509.MarshalECPrivateKey(g.ca.key); err != nil {
		return err
	}
	if err := json.NewEncoder(w).Encode(l); err != nil {
		return err
	}
	return w.Close()
}
