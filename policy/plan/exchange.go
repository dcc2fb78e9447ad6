package plan

// The grants of OAuth 2.0 that need no person.
const (
	GrantClientCredentials = "client_credentials"
	GrantRefreshToken      = "refresh_token"
)

// OAuth says how a credential's secret is exchanged for the access tokens that its hosts get.
type OAuth struct {
	Grant    string `json:"grant"`
	TokenURL string `json:"token_url"`
	// RevokeURL, if it is set, is the endpoint of RFC 7009.
	RevokeURL string `json:"revoke_url,omitempty"`
	ClientID  string `json:"client_id"`
	// SecretInBody sends the client's ID and secret as parameters, and not as Basic authentication.
	SecretInBody bool              `json:"secret_in_body,omitempty"`
	Scopes       []string          `json:"scopes,omitempty"`
	Params       map[string]string `json:"params,omitempty"`
}

// A GitHubApp says how a credential's secret, an app's private key, is exchanged for installation tokens.
type GitHubApp struct {
	// API is the URL of the REST API, with no final slash.
	API string `json:"api"`
	ID  string `json:"id"`
	// Owner is the account on which the app is installed.
	Owner string `json:"owner"`
	// Repos are names without the owner. Nil is all that the installation has.
	Repos []string `json:"repos,omitempty"`
	// Permissions are fewer than the installation's, unless there are none.
	Permissions map[string]string `json:"permissions,omitempty"`
}

// RefreshesToken reports whether the credential's source holds a refresh token, and so is written as well as read.
func (c Credential) RefreshesToken() bool {
	return c.OAuth != nil && c.OAuth.Grant == GrantRefreshToken
}

// IsExchanged reports whether the credential's hosts get a token that was issued for its secret.
func (c Credential) IsExchanged() bool { return c.OAuth != nil || c.GitHubApp != nil }
