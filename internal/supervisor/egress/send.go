package egress

import (
	"bufio"
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// sendTo sends a message of the supervisor's own to a target, by the route that the gateway would take.
// It goes to each address, since any might be the one that the gateway reached.
func (h *gatewayHandler) sendTo(ctx context.Context, target gateway.Target, message []byte) error {
	route, err := h.route(ctx, target)
	if err != nil {
		return err
	}
	results := make(chan error, len(route.Addrs))
	for _, addr := range route.Addrs {
		go func() { results <- h.sendAt(ctx, addr, route.Proxy, target, message) }()
	}
	var errs []error
	for range route.Addrs {
		if err := <-results; err != nil {
			errs = append(errs, err)
		}
	}
	if len(errs) < len(route.Addrs) {
		return nil
	}
	return errors.Join(errs...)
}

func (h *gatewayHandler) sendAt(ctx context.Context, addr netip.AddrPort, proxy *gateway.Proxy, target gateway.Target, message []byte) (err error) {
	var conn net.Conn
	dial := func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "tcp", addr.String())
		return err
	}
	if h.Network == nil {
		err = dial()
	} else {
		err = thread.InNetwork(h.Network, dial)
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	deadline, _ := ctx.Deadline() // zero is none
	_ = conn.SetDeadline(deadline)
	if proxy != nil {
		if _, err := Tunnel(conn, target.String(), proxy.Authorization); err != nil {
			return err
		}
	}
	_, err = conn.Write(message)
	return err
}

// Tunnel asks the proxy on conn for a tunnel to a host and port, and returns that.
func Tunnel(conn net.Conn, to, authorization string) (net.Conn, error) {
	connect := &http.Request{Method: http.MethodConnect, URL: &url.URL{Host: to}, Header: http.Header{"User-Agent": {"paddock"}}}
	if authorization != "" {
		connect.Header.Set("Proxy-Authorization", authorization)
	}
	if err := connect.Write(conn); err != nil {
		return nil, err
	}
	tunnel := bufferedConn{conn, bufio.NewReader(conn)}
	if res, err := http.ReadResponse(tunnel.in, connect); err != nil || res.StatusCode/100 != 2 { //nolint:bodyclose // its body is the tunnel
		return nil, errors.New("the proxy opened no tunnel")
	}
	return tunnel, nil
}

type bufferedConn struct {
	net.Conn
	in *bufio.Reader
}

func (c bufferedConn) Read(p []byte) (int, error) { return c.in.Read(p) }
