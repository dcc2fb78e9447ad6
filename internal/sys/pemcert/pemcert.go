// Package pemcert reads bundles of PEM certificates.
package pemcert

import (
	"bytes"
	"encoding/pem"
	"os"

	"github.com/paddock-sandbox/paddock/internal/sys/bom"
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
		bundle, err := os.ReadFile(path)
		switch {
		case err != nil:
		case isPlain(bundle):
			return bundle // decoding it would slow down a sandbox's start
		default:
			return Only(bundle)
		}
	}
	return nil
}

// isPlain reports whether a file starts and ends with a certificate, and has no other kind of block.
func isPlain(file []byte) bool {
	begin, end := []byte("-----BEGIN CERTIFICATE-----"), []byte("-----END CERTIFICATE-----\n")
	return bytes.HasPrefix(file, begin) && bytes.HasSuffix(file, end) &&
		bytes.Count(file, []byte("-----BEGIN")) == bytes.Count(file, begin)
}

// Only returns the certificates of a PEM file, without any key that is among them.
func Only(file []byte) []byte {
	var certificates []byte
	for block, rest := pem.Decode(bom.Trim(file)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certificates = append(certificates, pem.EncodeToMemory(&pem.Block{Type: block.Type, Bytes: block.Bytes})...)
		}
	}
	return certificates
}
