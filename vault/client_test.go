package vault

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Community Edition ignores namespaces, so a stand-in says what it was sent.
func TestNamespaceAndTLSSettingsAreSent(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprintf(w, `{"errors": ["%s at %s with %d certificate"]}`, r.Header.Get("X-Vault-Namespace"), r.TLS.ServerName, len(r.TLS.PeerCertificates))
	}))
	server.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	server.StartTLS()
	defer server.Close()

	der, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	must(t, err)
	cert, private := filepath.Join(t.TempDir(), "cert"), filepath.Join(t.TempDir(), "key")
	must(t, os.WriteFile(cert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	must(t, os.WriteFile(private, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), 0o600))

	id, _ := writeIdentity(t, anySigner, "agents")
	_, err = Open(t.Context(), Config{
		Address: server.URL, Namespace: "admin/agents", Identity: &id,
		CACert: cert, ClientCert: cert, ClientKey: private, TLSServerName: "example.com",
	}, "agents", []plan.Credential{kv(key)}, ignore, noWait(t))
	wantError(t, err, "admin/agents at example.com with 1 certificate")
}
