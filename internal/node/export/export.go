// Package export has the sinks that take a node's records elsewhere: S3-compatible
// storage, an OpenTelemetry collector, and Prometheus.
//
// It avoids the S3 and OpenTelemetry SDKs, since every sandbox runs this binary and would
// pay for their initialisation. Secrets are read from files at each use, so that they
// stay out of Nomad's configuration and can be rotated.
package export

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/bom"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// An endpoint is a server that takes exports.
type endpoint struct {
	url *url.URL
	// extraRoots returns PEM certificates to trust besides the system's.
	extraRoots func() ([]byte, error)

	mu     sync.Mutex
	client *http.Client // nil until its first use
}

func newEndpoint(address string, extraRoots func() ([]byte, error)) (*endpoint, error) {
	u, err := url.Parse(strings.TrimSpace(address))
	switch {
	case err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https":
		return nil, errors.New("url must start with https:// or http:// and a host")
	case u.User != nil || u.RawQuery != "":
		return nil, errors.New("url must have no password or query: Nomad shows its configuration to others, so secrets go in a file")
	}
	u.Path = "/" + strings.Trim(u.Path, "/")
	return &endpoint{url: u, extraRoots: extraRoots}, nil
}

func (e *endpoint) httpClient() (*http.Client, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.client != nil {
		return e.client, nil
	}
	extra, err := e.extraRoots()
	if err != nil {
		return nil, err
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, fmt.Errorf("load the system's CAs: %w", err)
	}
	roots.AppendCertsFromPEM(extra)
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.TLSClientConfig, transport.ResponseHeaderTimeout = &tls.Config{RootCAs: roots}, 30*time.Second
	e.client = &http.Client{
		Transport: transport, Timeout: 10 * time.Minute,
		// A redirect would turn the upload into a GET, whose success would look like a delivery.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return e.client, nil
}

// send makes a request, and fails unless it succeeds. The status is zero if there was no reply.
func (e *endpoint) send(req *http.Request, explain func(body []byte) string) (status int, err error) {
	client, err := e.httpClient()
	if err != nil {
		return 0, err
	}
	reply, err := client.Do(req)
	if err != nil {
		return 0, err
	}
	defer reply.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(reply.Body, 4096)) // the status says enough
	if reply.StatusCode/100 != 2 {
		err = fmt.Errorf("%s %s: status %d %s", req.Method, req.URL, reply.StatusCode, printable.String(explain(body)))
	}
	return reply.StatusCode, err
}

// settingLines returns the lines of a file, trimmed, without blank lines and comments.
func settingLines(path string) (lines []string, err error) {
	data, err := os.ReadFile(path)
	for line := range strings.Lines(string(bom.Decode(data))) {
		line = strings.TrimSpace(line)
		if line != "" && line[0] != '#' && line[0] != ';' {
			lines = append(lines, line)
		}
	}
	return lines, err
}
