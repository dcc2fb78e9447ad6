package e2b

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

// A key's secrets are its own. They have nothing to do with the operator's credentials, and go
// only where its sandboxes' [networkRules] send them.

const (
	secretIDPrefix = "sec_"
	maxSecretValue = 8 << 10
)

var secretNameSyntax = lazy.Regexp(`^[a-z0-9_-]{1,128}$`)

// A secretInfo is all that an answer says of a secret.
type secretInfo struct {
	ID        string            `json:"secretID"`
	Name      string            `json:"name"`
	Version   int               `json:"currentVersion"`
	Metadata  map[string]string `json:"metadata"`
	CreatedAt time.Time         `json:"createdAt"`
	UpdatedAt time.Time         `json:"updatedAt"`
}

// A secret is stored, for later releases to read: fields may be added, but never changed.
type secret struct {
	secretInfo
	Value string `json:"value"`
}

// A secretSet is one key's secrets, by name.
type secretSet map[string]*secret

func parseSecrets(text string) (secretSet, error) {
	secrets := secretSet{}
	if text == "" {
		return secrets, nil
	}
	if err := json.Unmarshal([]byte(text), &secrets); err != nil {
		return nil, fmt.Errorf("read the key's secrets: %w", err)
	}
	return secrets, nil
}

func (secrets secretSet) find(idOrName string) (*secret, error) {
	for _, found := range secrets {
		if found.ID == idOrName || found.Name == strings.ToLower(idOrName) {
			return found, nil
		}
	}
	return nil, errorf(http.StatusNotFound, "this key has no secret %.200q", idOrName)
}

var errNoSecrets = errorf(http.StatusNotImplemented, "secrets are not supported here")

func (s *Server) secrets(ctx context.Context, key *apikey.Key) (secretSet, error) {
	store := s.Client.SecretStore()
	if store == nil {
		return nil, errNoSecrets
	}
	text, err := store.Secrets(ctx, key.Namespace, secretsOwner(key))
	if err != nil {
		return nil, err
	}
	return parseSecrets(text)
}

func secretsOwner(key *apikey.Key) string { return digest([]byte(key.Name)) }

// changeSecrets stores what change makes of a key's secrets, and passes that on to its sandboxes.
func (s *Server) changeSecrets(c *call, change func(secretSet) error) error {
	store := s.Client.SecretStore()
	if store == nil {
		return errNoSecrets
	}
	err := store.UpdateSecrets(c.Context(), c.key.Namespace, secretsOwner(c.key), func(text string) (string, error) {
		secrets, err := parseSecrets(text)
		if err != nil {
			return "", err
		}
		if err := change(secrets); err != nil {
			return "", err
		}
		encoded, err := json.Marshal(secrets)
		if len(encoded) > client.MaxSecrets {
			return "", invalid("this key's secrets and their metadata would take more than the limit of %d KiB: delete some", client.MaxSecrets>>10)
		}
		return string(encoded), err
	})
	if err != nil {
		return err
	}
	return s.refreshHeaders(c.Context(), c.key)
}

// A secretVersion is what a request gives a secret. Without metadata, that stays as it is.
type secretVersion struct {
	Value    string            `json:"value"`
	Metadata map[string]string `json:"metadata"`
}

func (v secretVersion) applyTo(to *secret) error {
	if v.Value == "" || len(v.Value) > maxSecretValue || !httpguts.ValidHeaderFieldValue(v.Value) {
		return invalid("a secret's value takes 1 to %d bytes, and no control character, since it goes in a header", maxSecretValue)
	}
	to.Value, to.Version, to.UpdatedAt = v.Value, to.Version+1, time.Now().UTC()
	if v.Metadata != nil {
		to.Metadata = v.Metadata
	}
	return nil
}

func (s *Server) createSecret(c *call) error {
	var req struct {
		Name string `json:"name"`
		secretVersion
		Randomized bool `json:"randomizedPlaceholder"`
	}
	if err := decode(c.body, &req); err != nil {
		return err
	}
	if req.Randomized {
		return invalid("randomizedPlaceholder is not supported: refer to the secret as ${e2b.secrets.NAME}")
	}
	name := strings.ToLower(req.Name)
	if !secretNameSyntax.MatchString(name) || strings.HasPrefix(name, secretIDPrefix) {
		return invalid("a secret's name takes up to 128 letters, digits, - and _, and may not begin with %s", secretIDPrefix)
	}
	made := &secret{secretInfo: secretInfo{ID: secretIDPrefix + client.NewName(), Name: name, Metadata: map[string]string{}, CreatedAt: time.Now().UTC()}}
	if err := req.applyTo(made); err != nil {
		return err
	}
	err := s.changeSecrets(c, func(secrets secretSet) error {
		if secrets[name] != nil {
			return errorf(http.StatusConflict, "this key already has a secret named %s", name)
		}
		secrets[name] = made
		return nil
	})
	if err != nil {
		return err
	}
	return c.reply(http.StatusCreated, made.secretInfo)
}

func (s *Server) updateSecret(c *call) error {
	var req secretVersion
	if err := decode(c.body, &req); err != nil {
		return err
	}
	var found *secret
	err := s.changeSecrets(c, func(secrets secretSet) (err error) {
		found, err = secrets.find(c.PathValue("id"))
		if err != nil {
			return err
		}
		return req.applyTo(found)
	})
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, found.secretInfo)
}

func (s *Server) deleteSecret(c *call) error {
	err := s.changeSecrets(c, func(secrets secretSet) error {
		found, err := secrets.find(c.PathValue("id"))
		if err == nil {
			delete(secrets, found.Name)
		}
		return err
	})
	if err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

func (s *Server) getSecret(c *call) error {
	secrets, err := s.secrets(c.Context(), c.key)
	if err != nil {
		return err
	}
	found, err := secrets.find(c.PathValue("id"))
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, found.secretInfo)
}

func (s *Server) listSecrets(c *call) error {
	secrets, err := s.secrets(c.Context(), c.key)
	if err != nil {
		return err
	}
	var infos []secretInfo
	for _, found := range secrets {
		infos = append(infos, found.secretInfo)
	}
	return replyPage(c, infos, func(i secretInfo) (time.Time, string) { return i.CreatedAt, i.ID })
}
