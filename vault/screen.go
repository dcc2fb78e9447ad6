package vault

import (
	"bytes"
	"errors"
	"path/filepath"
	"slices"
)

const (
	// maxClaims bounds the encoded claims of an identity, and so what a Screen
	// remembers between writes.
	maxClaims = 8 << 10
	// minToken keeps a stray file from matching everything.
	minToken = 16
)

var (
	errHoldsIdentity = errors.New(`it holds the task's workload identity, and the workload must hold no secret. ` +
		`In each identity block set env = false and a filepath under private/, such as filepath = "private/paddock.jwt", and remove any template that reads that file`)
	errHoldsToken = errors.New(`it holds the task's Vault token, and the workload must hold no secret. ` +
		`Paddock needs no vault block: remove it, or set env = false and disable_file = true in it and remove any template that reads the token`)
	errHoldsConsulToken = errors.New(`it holds the task's Consul token, and the workload must hold no secret. ` +
		`Remove the template or the reference to CONSUL_TOKEN or CONSUL_HTTP_TOKEN that puts it there`)
)

// A Screen is a writer that fails once it is given one of the secrets that Nomad
// made for a task. It catches a job's mistakes, not an author who encodes them.
type Screen struct {
	allocID      string
	token        []byte
	consulTokens [][]byte
	window       []byte
}

// Screen returns a screen for the task's Vault and Consul tokens, and for every workload
// identity of its allocation. With no identity, that lets everything through.
func (id *Identity) Screen() *Screen {
	if id == nil {
		return &Screen{}
	}
	s := &Screen{allocID: id.AllocID}
	// Nomad writes this file for every task that has a vault block.
	if token, _ := id.readFile(filepath.Join(filepath.Dir(id.File), "vault_token")); len(token) >= minToken {
		s.token = []byte(token)
	}
	// The second is that of a Connect native service.
	for _, name := range []string{"consul_token", "si_token"} {
		if token, _ := id.readFile(filepath.Join(filepath.Dir(id.File), "..", "secrets", name)); len(token) >= minToken {
			s.consulTokens = append(s.consulTokens, []byte(token))
		}
	}
	return s
}

// HoldsConsulToken reports whether text has one of the task's Consul tokens in it.
func (s *Screen) HoldsConsulToken(text []byte) bool {
	return slices.ContainsFunc(s.consulTokens, func(token []byte) bool { return bytes.Contains(text, token) })
}

// Write finds secrets that span calls, too.
func (s *Screen) Write(p []byte) (int, error) {
	if s.allocID == "" {
		return len(p), nil
	}
	s.window = append(s.window, p...)
	if err := s.Check(s.window); err != nil {
		return 0, err
	}
	s.window = append(s.window[:0], s.window[max(0, len(s.window)-maxClaims):]...)
	return len(p), nil
}

// Check says which secret text holds, if any, and how to fix the job.
func (s *Screen) Check(text []byte) error {
	if s.token != nil && bytes.Contains(text, s.token) {
		return errHoldsToken
	}
	if s.HoldsConsulToken(text) {
		return errHoldsConsulToken
	}
	// Identities are known by what they say, since Nomad renews them at any time and
	// a job can have any number. Claims are a JSON object, which encodes to eyJ.
	for rest := text; ; {
		i := bytes.Index(rest, []byte(".eyJ"))
		if i < 0 {
			return nil
		}
		rest = rest[i+1:]
		end := bytes.IndexByte(rest[:min(len(rest), maxClaims)], '.')
		if end < 0 {
			continue
		}
		if claims, err := claimsOf("header." + string(rest[:end]) + ".signature"); err == nil && claims["nomad_allocation_id"] == s.allocID {
			return errHoldsIdentity
		}
	}
}
