package plan

import "strings"

// An Injection says how a secret is sent to some hosts. Exactly one of Header,
// Basic, Query and AWS is set.
type Injection struct {
	// Hosts always have ports: 443 where the policy gave none.
	Hosts  []Destination `json:"hosts"`
	Header string        `json:"header,omitempty"`
	// Basic sends Format, which is then USER:PASSWORD, as Basic authentication.
	Basic bool   `json:"basic,omitempty"`
	Query string `json:"query,omitempty"`
	// AWS signs requests. The secret is KEY_ID:SECRET_KEY[:SESSION_TOKEN].
	AWS bool `json:"aws_sigv4,omitempty"`
	// Format is what is sent, with {secret} standing for the secret.
	Format string `json:"format"`
}

// SecretMark stands for the secret in an injection's format.
const SecretMark = "{secret}"

// Fill returns Format with the secret filled in.
func (i Injection) Fill(secret string) string {
	return strings.ReplaceAll(i.Format, SecretMark, secret)
}
