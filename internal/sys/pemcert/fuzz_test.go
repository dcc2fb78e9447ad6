package pemcert

import (
	"bytes"
	"strings"
	"testing"
)

func FuzzOnly(f *testing.F) {
	const certificate = "-----BEGIN CERTIFICATE-----\nNote: x\n\nY2VydA==\n-----END CERTIFICATE-----\n"
	f.Add([]byte("\ufeff" + certificate + strings.ReplaceAll(certificate, "CERTIFICATE", "PRIVATE KEY") + certificate))
	f.Fuzz(func(t *testing.T, file []byte) {
		kept := Only(file)
		if !bytes.Equal(Only(kept), kept) || bytes.Count(kept, []byte("-----")) != 2*bytes.Count(kept, []byte(" CERTIFICATE-----")) {
			t.Errorf("kept %q", kept)
		}
	})
}
