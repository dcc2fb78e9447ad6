package client

import (
	"context"
	"fmt"
	"strings"

	"github.com/google/uuid"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// ErrBadToken is the error for a token that Nomad does not vouch for.
var ErrBadToken = wire.Denied.Errorf("Nomad knows no such token, or has no ACLs")

// NomadAs is like [Nomad], but its client acts with the given ACL token and never with NOMAD_TOKEN.
func NomadAs(token string) (*Client, error) {
	if uuid.Validate(token) != nil {
		return nil, ErrBadToken
	}
	api, err := newAPI()
	if err != nil {
		return nil, err
	}
	api.SetSecretID(token)
	return onCluster(api, Placement{}), nil
}

// TokenName returns the name of the client's ACL token. The error is [ErrBadToken] if the token is
// unknown or has expired, and on a cluster without ACLs, which would take any.
func (c *Client) TokenName(ctx context.Context) (string, error) {
	cluster, ok := c.backend.(*cluster)
	if !ok {
		return "", ErrBadToken
	}
	token, _, err := cluster.api.ACLTokens().Self(query(ctx, ""))
	switch {
	case err != nil && (isForbidden(err) || isMissing(err) || strings.Contains(err.Error(), "ACL ")):
		return "", ErrBadToken
	case err != nil:
		return "", fmt.Errorf("ask Nomad about the token: %w", err)
	case !isStoredToken(token):
		return "", ErrBadToken
	case token.Name == "":
		return fmt.Sprintf("token %.8s", token.AccessorID), nil
	}
	return token.Name, nil
}

// isStoredToken tells a real token from those that Nomad makes up, "anonymous" and "acls-disabled".
func isStoredToken(token *nomad.ACLToken) bool { return uuid.Validate(token.AccessorID) == nil }
