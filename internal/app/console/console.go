// Package console serves a web page for finding, watching and containing sandboxes.
//
// The server renders each view with html/template, and a small script fetches and shows it. Every
// request for data carries the viewer's secret in a header. There are no cookies, so no other site
// or port can borrow a viewer's authority. Nothing is stored: answers are only cached for seconds.
package console

import (
	"bytes"
	"context"
	"embed"
	"errors"
	"html/template"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/report"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const (
	policy = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; base-uri 'none'; " +
		"form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types views"
	// patience allows for a search of every node, and for an SSH agent that asks before it signs.
	patience = 2 * time.Minute
	maxForm  = 64 << 10
)

//go:embed web views
var files embed.FS

// A Config says what a console shows, and to whom.
type Config struct {
	// OnNomad lets viewers sign in with their ACL tokens, at the cluster that the NOMAD_* variables name.
	OnNomad bool
	// Namespace is empty for all.
	Namespace string
	// Domain is the console's name on other machines. Without it, only loopback names are answered.
	Domain string
	// Keys are trusted to seal records, besides those that are known.
	Keys []record.PublicKey
	// Owner is nil if the console is shared.
	Owner *Owner
}

// An Owner is the person who started the console, and the only viewer who gets its process's authority.
type Owner struct {
	// Secret is what the owner signs in with.
	Secret string
	Client *client.Client
	// KeyFile is as for [client.WithSigner], or empty.
	KeyFile string
	// Batches are the directories of batches to show besides the user's latest.
	Batches []string
}

type server struct {
	Config
	mux       *http.ServeMux
	templates *template.Template
	viewers   *viewers
	previews  expiring[*preview]
}

// New returns a console.
func New(config Config) http.Handler {
	s := &server{Config: config, mux: http.NewServeMux(), viewers: newViewers(config)}
	s.templates = template.Must(template.New("").Funcs(functions()).ParseFS(files, "views/*.html"))

	s.mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) { s.render(w, http.StatusOK, "index", config.OnNomad) })
	s.mux.Handle("GET /web/{file}", http.FileServerFS(files))
	s.mux.HandleFunc("GET /style.css", serveStyle)
	s.mux.HandleFunc("GET /terminal", s.serveTerminal)
	for name, view := range map[string]func(*request) (any, error){
		"sandbox": sandboxView, "record": recordView,
		"sandboxes": list(sandboxesView), "search": list(searchView), "inbox": list(inboxView),
		"holds": list(holdsView), "batches": list(batchesView), "batch": list(batchView),
	} {
		s.mux.Handle("GET /views/"+name, s.authenticated(func(w http.ResponseWriter, r *request) { s.serveView(w, r, name, view) }))
	}
	for name, action := range map[string]func(*request) (notice, error){
		"order": giveOrder, "release": release, "state": changeState, "decide": decide, "preview": s.openPreview,
	} {
		s.mux.Handle("POST /actions/"+name, s.authenticated(func(w http.ResponseWriter, r *request) { s.serveAction(w, r, action) }))
	}
	return s
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	host := strings.ToLower((&url.URL{Host: r.Host}).Hostname())
	if label, parent, _ := strings.Cut(host, "."); parent == s.previewDomain() {
		s.servePreview(w, r, label)
		return
	}
	for name, value := range map[string]string{
		"Content-Security-Policy": policy, "Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff",
		"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Resource-Policy": "same-origin", "Origin-Agent-Cluster": "?1",
	} {
		w.Header().Set(name, value)
	}
	switch {
	case !s.isOwnName(host): // as after DNS rebinding
		http.Error(w, "The console does not answer to that name. Use the link that it printed, or start it with --domain.", http.StatusMisdirectedRequest)
	case !isSameOrigin(r):
		http.Error(w, "The console does not answer other sites.", http.StatusForbidden)
	default:
		s.mux.ServeHTTP(w, r)
	}
}

func (s *server) isOwnName(host string) bool {
	addr, err := netip.ParseAddr(host)
	return err == nil && addr.IsLoopback() || host == "localhost" || host != "" && host == s.Domain
}

func isSameOrigin(r *http.Request) bool {
	origin := r.Header.Get("Origin")
	return origin == "" || origin == "http://"+r.Host || origin == "https://"+r.Host
}

// withPortOf returns a host at the port that a request was sent to.
func withPortOf(r *http.Request, host string) string {
	if _, port, err := net.SplitHostPort(r.Host); err == nil {
		return net.JoinHostPort(host, port)
	}
	return host
}

func serveStyle(w http.ResponseWriter, _ *http.Request) {
	own, _ := files.ReadFile("web/console.css") // it is embedded
	sheet, _ := report.Styled(string(own))
	w.Header().Set("Content-Type", "text/css; charset=utf-8")
	_, _ = w.Write([]byte(sheet))
}

// A request is one of a viewer who has signed in.
type request struct {
	*http.Request
	*viewer
}

func (s *server) authenticated(serve func(http.ResponseWriter, *request)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), patience)
		defer cancel()
		v, err := s.viewers.signIn(ctx, strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
		if err != nil {
			refuse(w, err)
			return
		}
		r = r.WithContext(ctx)
		r.Body = http.MaxBytesReader(w, r.Body, maxForm)
		if err := r.ParseForm(); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		serve(w, &request{r, v})
	}
}

// refuse answers a request whose viewer could not be signed in.
func refuse(w http.ResponseWriter, err error) {
	status := http.StatusServiceUnavailable
	if errors.Is(err, wire.Denied) {
		status = http.StatusUnauthorized
	}
	http.Error(w, err.Error(), status)
}

// A page is a view with what surrounds it.
type page struct {
	Name, Viewer string
	OnNomad      bool
	Waiting      int
	Problem      error
	View         any
	Err          error
	// Age is that of the oldest answer on the page, or zero if all are fresh.
	Age time.Duration
}

func (s *server) serveView(w http.ResponseWriter, r *request, name string, view func(*request) (any, error)) {
	ctx, oldest := withOldest(r.Context())
	r.Request = r.WithContext(ctx)
	all := r.listing(ctx)
	p := page{Name: name, Viewer: r.name, OnNomad: s.OnNomad, Problem: all.problem()}
	for _, box := range all.Sandboxes {
		p.Waiting += box.Waiting
	}
	p.View, p.Err = view(r)
	if age := time.Since(*oldest); age > maxFresh {
		p.Age = age.Round(time.Second)
	}
	s.render(w, http.StatusOK, "page", p)
}

// list adapts a view that never fails as a whole: it shows what it has, and says what is missing.
func list(view func(*request) any) func(*request) (any, error) {
	return func(r *request) (any, error) { return view(r), nil }
}

func (s *server) serveAction(w http.ResponseWriter, r *request, action func(*request) (notice, error)) {
	n, err := action(r)
	status := http.StatusOK
	if err != nil {
		n.Text, n.Failed, status = err.Error(), true, http.StatusUnprocessableEntity
	}
	s.render(w, status, "notice", n)
}

func (s *server) render(w http.ResponseWriter, status int, name string, data any) {
	var html bytes.Buffer
	if err := s.templates.ExecuteTemplate(&html, name, data); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = html.WriteTo(w)
}
