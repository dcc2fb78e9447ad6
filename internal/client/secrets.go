package client

import (
	"context"
	"errors"

	nomad "github.com/hashicorp/nomad/api"
)

// MaxSecrets is the most bytes of one owner's secrets, which must fit in a Nomad variable.
const MaxSecrets = 48 << 10

// A SecretStore is a backend that keeps the secrets of a server's callers, as one text for each
// owner in a namespace. An owner's name has only letters and digits.
type SecretStore interface {
	// Secrets returns "" for an owner that has none.
	Secrets(ctx context.Context, namespace, owner string) (string, error)
	// UpdateSecrets replaces them with what update makes of them. It may call that more than once.
	UpdateSecrets(ctx context.Context, namespace, owner string, update func(string) (string, error)) error
}

// SecretStore returns the backend's secrets, or nil if it keeps none.
func (c *Client) SecretStore() SecretStore {
	store, _ := c.backend.(SecretStore)
	return store
}

var _ SecretStore = (*cluster)(nil)

// secretsItem is the one item of an owner's variable.
const secretsItem = "secrets"

// secretsVariable returns an empty variable if there is none. No task's own identity can read its path.
func (c *cluster) secretsVariable(ctx context.Context, namespace, owner string) (*nomad.Variable, error) {
	path := "paddock/secrets/" + owner
	v, _, err := c.api.Variables().Read(path, query(ctx, namespace))
	if errors.Is(err, nomad.ErrVariablePathNotFound) {
		return &nomad.Variable{Namespace: namespace, Path: path, Items: nomad.VariableItems{}}, nil
	}
	return v, explain(err, "read on the variables paddock/secrets/*")
}

func (c *cluster) Secrets(ctx context.Context, namespace, owner string) (string, error) {
	v, err := c.secretsVariable(ctx, namespace, owner)
	if err != nil {
		return "", err
	}
	return v.Items[secretsItem], nil
}

func (c *cluster) UpdateSecrets(ctx context.Context, namespace, owner string, update func(string) (string, error)) error {
	for {
		v, err := c.secretsVariable(ctx, namespace, owner)
		if err != nil {
			return err
		}
		v.Items[secretsItem], err = update(v.Items[secretsItem])
		if err != nil {
			return err
		}
		_, _, err = c.api.Variables().CheckedUpdate(v, write(ctx, namespace))
		if _, raced := errors.AsType[nomad.ErrCASConflict](err); !raced {
			return explain(err, "write on the variables paddock/secrets/*")
		}
	}
}
