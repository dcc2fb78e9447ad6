// Package tunnel opens tunnels through HTTP proxies.
package tunnel

import (
	"bufio"
	"errors"
	"net"
	"net/http"
	"net/url"
)

// Open asks the proxy on conn for a tunnel to a host and port, and returns that.
func Open(conn net.Conn, to, authorization string) (net.Conn, error) {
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
