package egress

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A savedGateway is a gateway's state, as far as a supervisor needs to understand it. Programs
// in saved memory trust its CA on any node, yet the CA's key must not travel. So a node that shares
// snapshots derives the key from the cluster's and a salt, and shares only the salt.
type savedGateway struct {
	Version int             `json:"version"`
	CA      []byte          `json:"ca,omitempty"`
	Key     []byte          `json:"key,omitempty"`
	Salt    string          `json:"salt,omitempty"`
	Hosts   json.RawMessage `json:"hosts,omitempty"`
}

// deriveKey returns the key of the CA that has a salt.
func (s *Service) deriveKey(salt string) ([]byte, error) {
	cluster, err := snapshot.ReadClusterKey(s.config.Host.Sharing.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("sharing.key_file: %w", err)
	}
	scalar := cluster.Derive("authority", s.config.Plan.Storage.Namespace, salt)
	scalar[0] &= 0x7f // so that it is below the curve's order
	key, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), scalar)
	if err != nil {
		return nil, err
	}
	return x509.MarshalECPrivateKey(key)
}

// loadGateway returns the state that the sandbox's gateway starts with.
func (s *Service) loadGateway() (_ *GatewayState, err error) {
	dir, shared := s.config.Restore, savedGateway{Version: 1, Salt: rand.Text()}
	if dir == "" && s.config.Host.Sharing == (sandbox.Sharing{}) {
		return NewGatewayState(nil), nil
	}
	if dir != "" {
		shared = savedGateway{}
		text, sharedErr := os.ReadFile(filepath.Join(dir, snapshot.SharedGatewayFile))
		if sharedErr == nil {
			sharedErr = json.Unmarshal(text, &shared)
		}
		whole, err := os.ReadFile(filepath.Join(dir, snapshot.GatewayFile))
		if err == nil {
			s.keySalt = shared.Salt
			return NewGatewayState(whole), nil
		}
		if !errors.Is(err, fs.ErrNotExist) || sharedErr != nil {
			return nil, fmt.Errorf("read the snapshot: %w", errors.Join(err, sharedErr))
		}
	}
	s.keySalt = shared.Salt
	shared.Key, err = s.deriveKey(shared.Salt)
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(shared)
	return NewGatewayState(text), err
}

// askGateway returns the gateway's state, and decodes it into v.
func (s *Service) askGateway(ctx context.Context, v any) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, saveTimeout)
	defer cancel()
	text, err := s.gatewayState.Save(ctx)
	if err == nil && json.Unmarshal(text, v) != nil { // whose error could quote the key
		err = errors.New("the gateway's state is damaged")
	}
	return text, err
}

// SaveGateway stores, beside the VM that is saved in dir, what the gateways of its clones need.
func (s *Service) SaveGateway(ctx context.Context, dir string) error {
	var state savedGateway
	text, err := s.askGateway(ctx, &state)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, snapshot.GatewayFile), text, 0o600); err != nil {
		return err
	}
	// The cluster's key may have been changed or taken away since the CA was made.
	if derived, _ := s.deriveKey(s.keySalt); derived == nil || !bytes.Equal(derived, state.Key) {
		return nil
	}
	state.Key, state.Salt = nil, s.keySalt
	text, err = json.Marshal(state)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, snapshot.SharedGatewayFile), text, 0o600)
}

// AddUsage adds to used what the sandbox has consumed of its network's budgets on this node,
// and sets aside its shares of the node's accounts.
func (s *Service) AddUsage(ctx context.Context, used *snapshot.Used) (err error) {
	var state struct {
		Sent int64 `json:"sent"`
	}
	if _, err := s.askGateway(ctx, &state); err != nil {
		return err
	}
	used.BytesSent += plan.Size(max(state.Sent, 0))
	s.handler.mu.Lock()
	used.Connections += s.handler.connections
	s.handler.mu.Unlock()
	used.Accounts, err = s.budgets.give(ctx, s.config.Host, s.config.Payer, s.config.ID, s.config.ID)
	return err
}
