package e2b

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/app/e2b/envd"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// choosePorts makes a new sandbox's ports public if its key permits that, unless the request says not to.
func (o *options) choosePorts(key *apikey.Key) error {
	asked := o.Restrictions.Network
	if asked.Public != nil && *asked.Public && !key.PublicPorts {
		return invalid("this key's ports always need the sandbox's traffic access token: leave out allowPublicTraffic, or have the operator give the key public_ports=true")
	}
	if host := maskedHost(asked.MaskHost, 1); len(host) > 255 || !httpguts.ValidHostHeader(host) {
		return invalid("maskRequestHost takes a host, such as localhost:${PORT}")
	}
	o.PublicPorts = key.PublicPorts && !isFalse(asked.Public)
	return nil
}

func maskedHost(mask string, port uint16) string {
	return strings.ReplaceAll(mask, "${PORT}", strconv.Itoa(int(port)))
}

// findPublic returns a sandbox that takes requests to a port with no token, and its key, or nil.
// It looks only in the index, so that strangers cause no work.
func (s *Server) findPublic(id string, port uint16) (*apikey.Key, *sandbox) {
	if port == envd.Port || port == interpreterPort {
		return nil, nil
	}
	for _, key := range s.Keys {
		if !key.PublicPorts {
			continue
		}
		if box := s.index.known(key, id); box != nil && box.PublicPorts {
			return key, box
		}
	}
	return nil, nil
}

// admitPublic counts a request with no token. It refuses one that may not wake its sandbox.
func (s *Server) admitPublic(ctx context.Context, key *apikey.Key, box *sandbox) error {
	if !key.AllowPublic() {
		return errorf(http.StatusTooManyRequests, "the public ports of this sandbox's owner have had too many requests")
	}
	if box.AutoResume {
		return nil
	}
	return s.checkRunning(ctx, key, box.Name)
}

// portProxy serves one request, or WebSocket, from a port in a sandbox.
func (s *Server) portProxy(box *sandbox, guest interact.Client, port uint16) http.Handler {
	return &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", "sandbox"
			r.Out.URL.RawQuery = r.In.URL.RawQuery
			if mask := box.Restrictions.Network.MaskHost; mask != "" {
				r.Out.Host = maskedHost(mask, port)
				r.Out.Header.Set("X-Forwarded-Host", r.In.Host)
			}
			if port == interpreterPort {
				r.Out.Header[headerEnv] = encodeEnv(box.Env)
			}
			for _, secret := range []string{headerAccessToken, headerTrafficToken} {
				r.Out.Header.Del(secret)
			}
			if _, ours := s.Keys.Find(r.Out.Header.Get("X-API-Key")); ours {
				r.Out.Header.Del("X-API-Key")
			}
		},
		Transport: &http.Transport{
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
				conn, err := guest.Dial(ctx, port)
				for port == interpreterPort && errors.Is(err, wire.NotListening) && box.mayBeStarting(ctx) && sleep(ctx, nil, interpreterPoll) {
					conn, err = guest.Dial(ctx, port)
				}
				if err != nil {
					return nil, err
				}
				return conn, nil
			},
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 64 << 10,
		},
		FlushInterval: -1,
		ErrorLog:      slog.NewLogLogger(s.Log.Handler(), slog.LevelDebug),
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			message := "the sandbox's port gave no answer: " + err.Error()
			if errors.Is(err, wire.NotListening) {
				message = "the sandbox is running, but its port is not open: nothing listens on " + strconv.Itoa(int(port))
			}
			envd.WriteError(w, r, http.StatusBadGateway, message)
		},
	}
}
