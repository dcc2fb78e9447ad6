package pemcert

import (
	"os"
	"path/filepath"
	"testing"
)

func TestSystemHasNothingButCertificates(t *testing.T) {
	const (
		certificate = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
		key         = "-----BEGIN PRIVATE KEY-----\nBBBB\n-----END PRIVATE KEY-----\n"
	)
	path := filepath.Join(t.TempDir(), "roots.pem")
	t.Setenv("SSL_CERT_FILE", path)
	for _, file := range []string{
		certificate + certificate,
		certificate + key + certificate,
		"\ufeff" + certificate + certificate + "remark",
	} {
		if err := os.WriteFile(path, []byte(file), 0o600); err != nil {
			t.Fatal(err)
		}
		if got := string(System()); got != certificate+certificate {
			t.Errorf("%q gave %q", file, got)
		}
	}
}
