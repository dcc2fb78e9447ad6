package vault

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/hashicorp/vault/api"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

// The fields of the secret that holds a grant. Any other is left as it is.
const (
	refreshTokenField = "refresh_token"
	clientSecretField = "client_secret"
	// stateField holds a [grantState], as text.
	stateField = "paddock"
)

// A grant is an OAuth client's refresh token, with what the tasks that share it tell each other.
type grant struct {
	refreshToken, clientSecret string
	grantState
}

type grantState struct {
	// Holder is set while a task refreshes the grant. It names the task, and then the attempt.
	Holder string `json:"holder,omitempty"`
	// HolderAt is where that task keeps a new refresh token which it cannot store.
	HolderAt string `json:"holder_at,omitempty"`
	// Reusable is set once the issuer has given a token and left the refresh token as it was.
	Reusable bool `json:"reusable,omitempty"`
	// Tokens are the latest access tokens, by a digest of what was asked for.
	Tokens map[string]accessToken `json:"tokens,omitempty"`
	// Of is the digest of the refresh token that the rest is about. The operator may have stored another since.
	Of string `json:"of"`
}

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text)))[:32] }

func parseGrant(fields map[string]any) (g grant, err error) {
	refreshToken, _ := fields[refreshTokenField].(string)
	clientSecret, _ := fields[clientSecretField].(string)
	g.refreshToken, g.clientSecret = strings.TrimSpace(refreshToken), strings.TrimSpace(clientSecret)
	if g.refreshToken == "" {
		return g, fmt.Errorf("it has no text in the field %q", refreshTokenField)
	}
	state, _ := fields[stateField].(string)
	if json.Unmarshal([]byte(state), &g.grantState) != nil || g.Of != digest(g.refreshToken) {
		g.grantState = grantState{}
	}
	if g.Tokens == nil {
		g.Tokens = map[string]accessToken{}
	}
	return g, nil
}

// changeFields applies change to the grant in fields, and reports whether they are to be written.
func changeFields(fields map[string]any, change func(*grant) bool) (bool, error) {
	g, err := parseGrant(fields)
	if err != nil || !change(&g) {
		return false, err
	}
	g.Of = digest(g.refreshToken)
	state, err := json.Marshal(g.grantState)
	fields[refreshTokenField], fields[stateField] = g.refreshToken, string(state)
	return err == nil, err
}

// A grantStore is where a grant is kept: in a KV engine of version 2, or in a JSON file.
type grantStore struct {
	APIPath string     `json:"api_path,omitempty"`
	File    string     `json:"file,omitempty"`
	Pending pendingDir `json:"pending,omitempty"`

	session *session
}

func (s grantStore) String() string { return s.APIPath + s.File }

// update shows change the grant, and stores what it makes of that if it returns true.
// It is called again if another task has written the grant meanwhile.
func (s grantStore) update(ctx context.Context, change func(*grant) bool) (err error) {
	if s.File != "" {
		err = s.updateFile(ctx, change)
	} else {
		err = errPageChanged
		for errors.Is(err, errPageChanged) {
			err = s.updateVault(ctx, change)
		}
	}
	if hasStatus(err, http.StatusForbidden) {
		err = fmt.Errorf("%w. Run `paddock vault init` again: %s needs read and update there", err, s.session.principal())
	}
	if err != nil {
		return fmt.Errorf("update %s: %w", s, err)
	}
	return nil
}

func (s grantStore) updateVault(ctx context.Context, change func(*grant) bool) error {
	stored, err := s.session.read(ctx, s.APIPath)
	if err != nil {
		return err
	}
	fields, _ := stored["data"].(map[string]any)
	metadata, _ := stored["metadata"].(map[string]any)
	if fields == nil {
		return errors.New("there is no such secret in Vault, or it has been deleted")
	}
	if write, err := changeFields(fields, change); !write {
		return err
	}
	_, err = s.session.call(ctx, func(vault *api.Logical) (*api.Secret, error) {
		return vault.WriteWithContext(ctx, s.APIPath, map[string]any{"options": map[string]any{"cas": metadata["version"]}, "data": fields})
	})
	if hasStatus(err, http.StatusBadRequest) && strings.Contains(err.Error(), "check-and-set") {
		return errPageChanged
	}
	return err
}

func (s grantStore) updateFile(ctx context.Context, change func(*grant) bool) error {
	path, err := filepath.EvalSymlinks(s.File)
	if err != nil {
		return err
	}
	lock, err := flock.Open(ctx, filepath.Dir(path), flock.Exclusive) // the file itself is replaced
	if err != nil {
		return err
	}
	defer flock.Release(lock)
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	text, err := fromFile(path)
	if err != nil {
		return err
	}
	var fields map[string]any
	if json.Unmarshal([]byte(text.Reveal()), &fields) != nil {
		return fmt.Errorf(`it is not a JSON object: write {%q: "...", %q: "..."}`, refreshTokenField, clientSecretField)
	}
	if write, err := changeFields(fields, change); !write {
		return err
	}
	if err := atomicfile.WriteJSON(path, fields); err != nil {
		return err
	}
	owner := info.Sys().(*syscall.Stat_t)
	return errors.Join(os.Chown(path, int(owner.Uid), int(owner.Gid)), os.Chmod(path, info.Mode()), atomicfile.Sync(filepath.Dir(path)))
}

// release stores a refresh, or else one that is pending, and takes away the holder's lock.
// It may be repeated. A refresh token that the operator has stored meanwhile stays.
func (s grantStore) release(ctx context.Context, holder string, r *refresh) error {
	var unreadable error
	err := s.update(ctx, func(g *grant) bool {
		if r == nil && g.Holder != "" {
			r, unreadable = s.Pending.find(g.refreshToken)
		}
		held := strings.HasPrefix(g.Holder, holder) && unreadable == nil
		apply := r != nil && r.Spent == digest(g.refreshToken) && (held || r.RefreshToken != g.refreshToken)
		if apply {
			g.Reusable = r.RefreshToken == g.refreshToken && (g.Reusable || r.Token.Value != g.Tokens[r.Terms].Value && r.Token.isLive())
			g.refreshToken, g.Tokens[r.Terms] = r.RefreshToken, r.Token
			maps.DeleteFunc(g.Tokens, func(_ string, t accessToken) bool { return !t.isLive() })
		}
		if apply || held {
			g.Holder, g.HolderAt = "", ""
		}
		return apply || held
	})
	if err == nil && r != nil {
		s.Pending.remove(r)
	}
	return errors.Join(err, unreadable)
}
