package egress

import (
	"context"
	"encoding/pem"
	"errors"
	"os"

	"github.com/paddock-sandbox/paddock/internal/wire"
)

// bundles are where Linux distributions keep their trusted CAs. Package x509
// knows them too, but its pools cannot be listed or sent to another process.
var bundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", // Debian, Ubuntu, Alpine, Arch
	"/etc/pki/tls/certs/ca-bundle.crt",   // Fedora, RHEL
	"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
	"/etc/ssl/ca-bundle.pem", // SUSE
	"/etc/ssl/cert.pem",
}

func systemRoots() []byte {
	paths := bundles
	if path := os.Getenv("SSL_CERT_FILE"); path != "" {
		paths = []string{path}
	}
	for _, path := range paths {
		if roots, err := os.ReadFile(path); err == nil {
			return roots
		}
	}
	return nil
}

func (s *server) serveRoots(_ context.Context, _ wire.None, stream *wire.Stream) error {
	if s.rootsSent.Swap(true) {
		return errors.New("the roots were already sent") // and are too large to send at will
	}
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	w := stream.Writer(wire.Stdout)
	if _, err := w.Write(append(certificatesIn(systemRoots()), certificatesIn(s.UpstreamCA)...)); err != nil {
		return err
	}
	return w.Close()
}

// certificatesIn drops all else from a PEM file: some hold a private key too.
func certificatesIn(file []byte) (certificates []byte) {
	for block, rest := pem.Decode(file); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certificates = append(certificates, pem.EncodeToMemory(block)...)
		}
	}
	return certificates
}
