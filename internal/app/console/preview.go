package console

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

const (
	previewCookie = "paddock-preview"
	previewEntry  = "/.paddock/enter"
	previewIdle   = 30 * time.Minute
	maxPreviews   = 256
	// previewPolicy keeps a workload's page from using the viewer's browser to fetch from other hosts.
	previewPolicy = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; form-action 'self'; frame-ancestors 'self'; " +
		"sandbox allow-scripts allow-same-origin allow-forms"
)

// A preview is a viewer's way to one port of one sandbox. It has a host name of its own, so its pages
// share nothing with the console or with each other. Its secret opens nothing else.
type preview struct {
	viewer *viewer
	box    client.Info
	port   uint16
	secret string

	mu sync.Mutex
	// client is shared by the requests in progress, which users counts. It is closed some seconds after the last.
	client *client.Client
	users  int
}

func (s *server) previewDomain() string { return cmp.Or(s.Domain, "localhost") }

func isHTTPS(r *http.Request) bool {
	return r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" || strings.HasPrefix(r.Header.Get("Origin"), "https:")
}

func (s *server) openPreview(r *request) (notice, error) {
	port, err := strconv.ParseUint(r.FormValue("port"), 10, 16)
	if err != nil || port == 0 {
		return notice{}, fmt.Errorf("%.20q is no port", r.FormValue("port"))
	}
	box, err := r.find(r.Context(), r.FormValue("ref"))
	if err != nil {
		return notice{}, err
	}
	p, label := &preview{viewer: r.viewer, box: box.Info, port: uint16(port), secret: rand.Text()}, client.NewName()
	conn, err := p.dial(r.Context())
	if err != nil {
		return notice{}, fmt.Errorf("connect to port %d: %w", port, err)
	}
	_ = conn.Close()
	s.previews.add(label, p, previewIdle, maxPreviews)
	entry := url.URL{Scheme: "http", Host: withPortOf(r.Request, label+"."+s.previewDomain()), Path: previewEntry, RawQuery: p.secret}
	if isHTTPS(r.Request) {
		entry.Scheme = "https"
	}
	return notice{Text: fmt.Sprintf("Port %d of %s is ready. The workload wrote all that it shows, so type no secret there.", port, box.Name), Link: entry.String()}, nil
}

func (p *preview) admits(secret string) bool {
	return subtle.ConstantTimeCompare([]byte(secret), []byte(p.secret)) == 1
}

func (s *server) servePreview(w http.ResponseWriter, r *http.Request, label string) {
	p, ok := s.previews.get(label)
	if ok && r.URL.Path == previewEntry && p.admits(r.URL.RawQuery) {
		http.SetCookie(w, &http.Cookie{Name: previewCookie, Value: p.secret, Path: "/", HttpOnly: true, Secure: isHTTPS(r), SameSite: http.SameSiteLaxMode})
		w.Header().Set("Referrer-Policy", "no-referrer")
		http.Redirect(w, r, "/", http.StatusSeeOther)
		return
	}
	cookie, err := r.Cookie(previewCookie)
	if !ok || err != nil || !p.admits(cookie.Value) || !isSameOrigin(r) {
		http.Error(w, "Open this preview from the console.", http.StatusForbidden)
		return
	}
	if _, err := s.viewers.signIn(r.Context(), p.viewer.secret); err != nil {
		refuse(w, err)
		return
	}
	ctx, cancel := s.viewers.whileSignedIn(r.Context(), p.viewer)
	defer cancel()
	defer p.hold()()
	proxy := httputil.ReverseProxy{
		Rewrite: p.rewrite, ModifyResponse: confine,
		Transport: &http.Transport{
			DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return p.dial(ctx) },
			DisableKeepAlives: true, MaxResponseHeaderBytes: 64 << 10,
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			http.Error(w, printable.String(err.Error()), http.StatusBadGateway)
		},
	}
	proxy.ServeHTTP(finalOnly{w}, r.WithContext(ctx))
}

// hold keeps the connection to the sandbox open until release is called, and a little longer for the rest of a page.
func (p *preview) hold() (release func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.users == 0 {
		p.client = p.viewer.client.Separate()
	}
	p.users++
	return func() {
		time.AfterFunc(watched, func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.users--
			if p.users == 0 {
				p.client.Close()
			}
		})
	}
}

// dial connects to the port. The connection lasts for as long as the caller holds the preview.
func (p *preview) dial(ctx context.Context) (net.Conn, error) {
	defer p.hold()()
	box := p.client.Sandbox(p.box)
	if err := leavePaused(ctx, box); err != nil {
		return nil, err
	}
	guest, err := box.Guest(ctx)
	if err != nil {
		return nil, err
	}
	return guest.Dial(ctx, p.port)
}

// rewrite addresses a request as a development server expects, and takes out the preview's secret.
func (p *preview) rewrite(r *httputil.ProxyRequest) {
	inside := &url.URL{Scheme: "http", Host: fmt.Sprint("localhost:", p.port)}
	r.SetURL(inside)
	if r.In.Header.Get("Origin") != "" {
		r.Out.Header.Set("Origin", inside.String())
	}
	r.Out.Header.Del("Cookie")
	for _, cookie := range r.In.Cookies() {
		if name, ok := strings.CutPrefix(cookie.Name, previewCookie+"."); ok { // and none of a parent domain's
			cookie.Name = name
			r.Out.AddCookie(cookie)
		}
	}
}

// confine keeps a reply's effects within the preview's origin.
func confine(reply *http.Response) error {
	cookies := reply.Cookies()
	for _, name := range []string{
		"Set-Cookie", "Clear-Site-Data", "Alt-Svc", "Strict-Transport-Security", "Nel", "Report-To", "Reporting-Endpoints", "Link",
		"Content-Security-Policy", "Content-Security-Policy-Report-Only", "Access-Control-Allow-Origin",
	} {
		reply.Header.Del(name)
	}
	for _, cookie := range cookies {
		cookie.Name, cookie.Domain = previewCookie+"."+cookie.Name, ""
		reply.Header.Add("Set-Cookie", cookie.String())
	}
	if to, err := reply.Location(); err == nil && to.Host == reply.Request.URL.Host {
		to.Scheme, to.Host = "", ""
		reply.Header.Set("Location", to.String())
	}
	reply.Header.Set("Content-Security-Policy", previewPolicy)
	reply.Header.Set("Referrer-Policy", "same-origin")
	reply.Header.Set("Cache-Control", "no-store") // or a browser would show what the sandbox no longer serves
	reply.Header.Set("Cross-Origin-Resource-Policy", "same-origin")
	return nil
}

// finalOnly drops informational replies, whose headers do not go through [confine].
type finalOnly struct{ http.ResponseWriter }

func (w finalOnly) WriteHeader(status int) {
	if status >= http.StatusOK {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w finalOnly) Unwrap() http.ResponseWriter { return w.ResponseWriter }
