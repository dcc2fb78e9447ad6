// Package httpserver has what Paddock's HTTP servers share: TLS from files, and shutting down.
package httpserver

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"time"
)

// shutdownGrace is how long requests get to finish. Streams never do.
const shutdownGrace = 2 * time.Second

// Serve answers on a listener until ctx ends, and then gives requests a moment to finish.
func Serve(ctx context.Context, server *http.Server, listener net.Listener) error {
	defer server.Close()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownGrace)
	defer cancel()
	_ = server.Shutdown(ctx) // Close ends the rest
	return nil
}

// TLSFiles are the paths of PEM files. Any may be empty. The certificate and its key are
// read again for each handshake, so a renewal needs no restart.
type TLSFiles struct{ Cert, Key, CA string }

// ServerConfig returns the settings for a server that has the certificate. With a CA, it
// requires callers to have a certificate from it.
func (f TLSFiles) ServerConfig(log *slog.Logger) (*tls.Config, error) {
	current, err := f.certificate(log)
	if err != nil {
		return nil, err
	}
	authorities, err := f.authorities()
	if err != nil {
		return nil, err
	}
	config := &tls.Config{ClientCAs: authorities, GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current(), nil }}
	if authorities != nil {
		config.ClientAuth = tls.RequireAndVerifyClientCert
	}
	return config, nil
}

// ClientConfig returns the settings for a client that trusts the CA and shows the certificate.
func (f TLSFiles) ClientConfig(serverName string, log *slog.Logger) (*tls.Config, error) {
	authorities, err := f.authorities()
	if err != nil {
		return nil, err
	}
	config := &tls.Config{RootCAs: authorities, ServerName: serverName}
	if f.Cert == "" {
		return config, nil
	}
	current, err := f.certificate(log)
	if err != nil {
		return nil, err
	}
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return current(), nil }
	return config, nil
}

func (f TLSFiles) authorities() (*x509.CertPool, error) {
	if f.CA == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(f.CA)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s has no PEM certificate", f.CA)
	}
	return pool, nil
}

// certificate returns a function that reads the certificate. While the files do not match,
// as halfway through a renewal, that returns the last good one.
func (f TLSFiles) certificate(log *slog.Logger) (func() *tls.Certificate, error) {
	last, err := tls.LoadX509KeyPair(f.Cert, f.Key)
	if err != nil {
		return nil, fmt.Errorf("read %s and %s: %w", f.Cert, f.Key, err)
	}
	var mu sync.Mutex
	var broken bool
	return func() *tls.Certificate {
		mu.Lock()
		defer mu.Unlock()
		pair, err := tls.LoadX509KeyPair(f.Cert, f.Key)
		if err == nil {
			last = pair
		} else if !broken {
			log.Error("the certificate cannot be used, so the last good one stays", "file", f.Cert, "error", err)
		}
		broken = err != nil
		return new(last)
	}, nil
}
