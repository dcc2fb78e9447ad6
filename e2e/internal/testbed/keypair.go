package testbed

import (
	"crypto/x509"
	"encoding/pem"
	"os"
)

// WriteKeyPair writes a certificate for the host and its key to one PEM file, for a
// server that is not ours. The certificate is from the authority in [CAFile].
func (h *Host) WriteKeyPair(path string) error {
	cert, err := issue(&x509.Certificate{DNSNames: []string{h.Name}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}})
	if err != nil {
		return err
	}
	key, err := x509.MarshalPKCS8PrivateKey(cert.PrivateKey)
	if err != nil {
		return err
	}
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Leaf.Raw})
	return os.WriteFile(path, append(text, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...), 0o600)
}
