package plan

import (
	"slices"
	"strings"
	"time"
)

// A Certificate is a client certificate that Vault's PKI engine signs for each task.
type Certificate struct {
	Mount string `json:"mount"`
	Role  string `json:"role"`
	// OwnRole says that Vault's admin has made the role, so `paddock vault init` leaves it alone.
	OwnRole bool `json:"own_role,omitempty"`
	// CommonName may have [NamespaceMark] and [JobMark] between dots, and SPIFFEID between slashes.
	CommonName string        `json:"common_name,omitempty"`
	SPIFFEID   string        `json:"spiffe_id,omitempty"`
	TTL        time.Duration `json:"ttl_ns"`
}

// SignPath returns the path in Vault at which the certificate is signed.
func (c Certificate) SignPath() string { return c.Mount + "/sign/" + c.Role }

// HasSource reports whether the credential has a secret in Vault, a variable or a file.
func (c Credential) HasSource() bool { return c.Vault != nil || c.FromEnv != "" || c.FromFile != "" }

// SendsSecret reports whether the credential's hosts learn a secret, which they could repeat. A certificate is none.
func (c Credential) SendsSecret() bool { return c.HasSource() && c.Protocol != ProtocolTLS }

// PresentsCertificate reports whether the credential's hosts get a client certificate.
func (c Credential) PresentsCertificate() bool {
	return c.Protocol == ProtocolTLS || c.Certificate != nil
}

// CertificateName returns the name under which a broker serves the credential's certificate and
// its key, in PEM. It is the credential's own, unless there is a token as well.
func (c Credential) CertificateName() string {
	if c.Certificate != nil && c.HasSource() {
		return c.Name + "/certificate"
	}
	return c.Name
}

// HasRequestRules reports whether a host that has a credential is intercepted for some other reason
// than that, or its credential permits only some requests.
func (a Access) HasRequestRules(to Endpoint) bool {
	c, _ := a.Plan.CredentialFor(to.Host, to.Port)
	if now, changed := a.Redefined(c.Name); changed && (len(now.Rules) > 0 || a.Permission.Egress.Connect(to.Host, to.Port).Intercept) {
		return true
	}
	e := a.Plan.Egress
	e.Intercept = slices.Clone(e.Intercept)
	for _, own := range c.Hosts() {
		if i := slices.Index(e.Intercept, own); i >= 0 {
			e.Intercept = slices.Delete(e.Intercept, i, i+1)
		}
	}
	return len(c.Rules) > 0 || e.Connect(to.Host, to.Port).Intercept
}

// NeedsIdentity reports whether the credential is made from a workload identity, which only a Nomad task has.
func (c Credential) NeedsIdentity() bool {
	var templates string
	if c.Vault != nil {
		templates = c.Vault.Path
	}
	if c.Certificate != nil {
		templates += c.Certificate.CommonName + c.Certificate.SPIFFEID
	}
	return strings.Contains(templates, NamespaceMark) || strings.Contains(templates, JobMark)
}
