package image

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"time"
)

var errStalled = errors.New("the registry sent nothing")

func (s *Store) transport() *http.Transport {
	return &http.Transport{
		Proxy:              http.ProxyFromEnvironment,
		DialContext:        (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
		TLSClientConfig:    &tls.Config{RootCAs: s.RootCAs},
		DisableCompression: true, // digests are of the bytes as stored

		OnProxyConnectResponse: checkProxyResponse,
	}
}

// checkProxyResponse marks a proxy's failure to reach a registry as an outage. The error
// that net/http gives for it is only text.
func checkProxyResponse(_ context.Context, _ *url.URL, connect *http.Request, resp *http.Response) error {
	if resp.StatusCode < http.StatusInternalServerError && resp.StatusCode != http.StatusTooManyRequests {
		return nil
	}
	return outageError{fmt.Errorf("the proxy answered %d %s for %s", resp.StatusCode, http.StatusText(resp.StatusCode), connect.Host)}
}

// isLoopback reports whether a host, with or without a port, is this machine by its spelling.
func isLoopback(host string) bool {
	host = (&url.URL{Host: host}).Hostname()
	addr, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && addr.IsLoopback()
}

// A safeTransport carries every request of a pull, including those for tokens and after
// redirects. It allows plain HTTP only on loopback, keeps a remote registry from redirecting
// to loopback, and ends a request that has stalled.
type safeTransport struct {
	next  http.RoundTripper
	local bool // the registry is on loopback
	stall time.Duration
}

func (g safeTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	switch loopback := isLoopback(req.URL.Host); {
	case loopback && !g.local:
		return nil, fmt.Errorf("refused to follow a remote registry to %s on this host", req.URL.Host)
	case !loopback && req.URL.Scheme != "https":
		return nil, fmt.Errorf("refused plain HTTP to %s; only a registry on loopback may go without TLS", req.URL.Host)
	}
	ctx, cancel := context.WithCancelCause(req.Context())
	timer := time.AfterFunc(g.stall, func() { cancel(fmt.Errorf("%w for %s", errStalled, g.stall)) })
	resp, err := g.next.RoundTrip(req.WithContext(ctx))
	timer.Stop()
	if err != nil {
		cancel(err)
		return nil, err
	}
	resp.Body = &watchedBody{resp.Body, timer, g.stall, cancel}
	return resp, nil
}

// A watchedBody runs its request's stall timer during each read.
type watchedBody struct {
	body   io.ReadCloser
	timer  *time.Timer
	stall  time.Duration
	cancel context.CancelCauseFunc
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.stall)
	defer b.timer.Stop()
	return b.body.Read(p)
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.body.Close()
}
