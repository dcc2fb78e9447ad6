// Package pemcert reads bundles of PEM certificates.
package pemcert

import (
	"bytes"
	"encoding/pem"
	"os"
)

// Bundles lists where distributions keep their certificate authorities.
func Bundles() []string {
	return []string{
		"/etc/ssl/certs/ca-certificates.crt", // Debian, Ubuntu, Alpine, Arch
		"/etc/pki/tls/certs/ca-bundle.crt",   // Fedora, RHEL
		"/etc/ssl/ca-bundle.pem",             // openSUSE
		"/etc/ssl/cert.pem",                  // Alpine
	}
}

// System returns this machine's authorities, or nil if it has none.
func System() []byte {
	for _, path := range append([]string{os.Getenv("SSL_CERT_FILE")}, Bundles()...) {
		if bundle, err := os.ReadFile(path); err == nil {
			return Only(bundle)
		}
	}
	return nil
}

// Only returns the certificates of a PEM file, without any key that is among them.
func Only(file []byte) []byte {
	var certificates []byte
	rest := bytes.TrimPrefix(file, []byte("\ufeff"))
	for {
		var block *pem.Block
		if block, rest = pem.Decode(rest); block == nil {
			return certificates
		}
		if block.Type == "CERTIFICATE" {
			certificates = append(certificates, pem.EncodeToMemory(&pem.Block{Type: block.Type, Bytes: block.Bytes})...)
		}
	}
}
