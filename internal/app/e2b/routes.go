package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxBody leaves room in a frame for a verifier's files.
	maxBody     = 512 * plan.KiB
	bodyTimeout = 30 * time.Second
)

// A call is one request from a known key.
type call struct {
	*http.Request
	w    http.ResponseWriter
	key  *apikey.Key
	body []byte
}

func (s *Server) routes() *http.ServeMux {
	mux := http.NewServeMux()
	for pattern, handle := range map[string]func(*call) error{
		"POST /sandboxes":                           s.create,
		"POST /v2/sandboxes":                        s.create,
		"GET /sandboxes":                            s.list,
		"GET /v2/sandboxes":                         s.list,
		"GET /sandboxes/{id}":                       s.get,
		"DELETE /sandboxes/{id}":                    s.kill,
		"POST /sandboxes/{id}/connect":              s.connect,
		"POST /v2/sandboxes/{id}/connect":           s.connect,
		"POST /sandboxes/{id}/resume":               s.connect,
		"POST /sandboxes/{id}/timeout":              s.setTimeout,
		"PUT /sandboxes/{id}/network":               s.updateNetwork,
		"POST /sandboxes/{id}/pause":                s.pause,
		"GET /sandboxes/{id}/metrics":               s.metrics,
		"GET /sandboxes/{id}/logs":                  s.logs,
		"GET /v2/sandboxes/{id}/logs":               s.logsV2,
		"POST /sandboxes/{id}/fork":                 s.withSandbox(s.fork),
		"POST /sandboxes/{id}/snapshots":            s.withSandbox(s.snapshot),
		"GET /snapshots":                            s.listSnapshots,
		"DELETE /templates/{id}":                    s.deleteTemplate,
		"GET /templates/aliases/{name}":             s.findTemplate,
		"POST /v3/templates":                        s.registerBuild,
		"GET /templates/{id}/files/{hash}":          s.offerUpload,
		"POST /v2/templates/{id}/builds/{build}":    s.startBuild,
		"GET /templates/{id}/builds/{build}/status": s.buildStatus,
		"GET /templates":                            s.listTemplates,
		"GET /v2/templates":                         s.listTemplates,
		"GET /templates/{id}":                       s.withTags(getTemplate),
		"GET /v2/templates/{id}":                    s.withTags(getTemplate),
		"GET /templates/{id}/{part}":                s.templatePart,
		"POST /templates/tags":                      s.assignTags,
		"DELETE /templates/tags":                    s.deleteTags,
		"POST /volumes":                             s.createVolume,
		"GET /volumes":                              s.listVolumes,
		"GET /volumes/{id}":                         s.getVolume,
		"DELETE /volumes/{id}":                      s.deleteVolume,
		"POST /secrets":                             s.createSecret,
		"GET /secrets":                              s.listSecrets,
		"GET /secrets/{id}":                         s.getSecret,
		"POST /secrets/{id}":                        s.updateSecret,
		"DELETE /secrets/{id}":                      s.deleteSecret,
		"GET /sandboxes/{id}/patch":                 s.patch,
		"POST /sandboxes/{id}/verify":               s.withSandbox(s.verify),
		"GET /sandboxes/{id}/record":                s.record,
		"GET /sandboxes/{id}/record/{file...}":      s.record,

		"PUT /sandboxes/{id}/paused-retention": unsupported("a paused sandbox is kept until it is killed"),
		"/":                                    unsupported("Paddock's manual lists the routes that are"),
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			c := &call{Request: r, w: w}
			err := s.readCall(c)
			if err == nil {
				err = handle(c)
			}
			if err != nil {
				s.fail(c, err)
			}
		})
	}
	s.routeVolumeContent(mux)
	mux.HandleFunc("PUT /uploads/{hash}", s.serveUpload)
	return mux
}

func unsupported(advice string) func(*call) error {
	return func(c *call) error {
		return errorf(http.StatusNotImplemented, "%.20s %.200s is not supported: %s", c.Method, c.URL.EscapedPath(), advice)
	}
}

// readCall authenticates a call, counts it against its key's rate, and reads its body.
func (s *Server) readCall(c *call) (err error) {
	key, known := s.Keys.Find(c.Header.Get("X-API-Key"))
	if !known {
		return errorf(http.StatusUnauthorized, "the X-API-Key header is missing, or holds no key of this server's; set E2B_API_KEY")
	}
	c.key = key
	if !key.Allow() {
		c.w.Header().Set("Retry-After", "1")
		return errTooFast
	}
	conn := http.NewResponseController(c.w)
	_ = conn.SetReadDeadline(time.Now().Add(bodyTimeout)) // every real connection can
	c.body, err = io.ReadAll(http.MaxBytesReader(c.w, c.Body, int64(maxBody)))
	if _, large := errors.AsType[*http.MaxBytesError](err); large {
		return errorf(http.StatusRequestEntityTooLarge, "the request is larger than the limit of %s", maxBody)
	}
	if err != nil {
		return invalid("the request could not be read: %v", err)
	}
	_ = conn.SetReadDeadline(time.Time{})
	return nil
}

// withSandbox is for the routes that need a sandbox to run.
func (s *Server) withSandbox(handle func(*call, *sandbox) error) func(*call) error {
	return func(c *call) error {
		return s.useAwake(c.Context(), c.key, c.PathValue("id"), func(box *sandbox) error { return handle(c, box) })
	}
}

// reply sends a status, with v as JSON unless it is nil. It returns nil, for a handler to return.
func (c *call) reply(status int, v any) error {
	if v == nil {
		c.w.WriteHeader(status)
		return nil
	}
	c.w.Header().Set("Content-Type", "application/json")
	c.w.WriteHeader(status)
	_ = json.NewEncoder(c.w).Encode(v) // the caller may have gone
	return nil
}

func (s *Server) fail(c *call, err error) {
	r := toAPIError(err)
	if r.Status == http.StatusInternalServerError && !errors.Is(err, context.Canceled) {
		s.Log.Error("a request failed", "route", c.Pattern, "key", cmp.Or(c.key, new(apikey.Key)).Name, "error", err)
	}
	_ = c.reply(r.Status, r)
}

// An apiError is an error in the form of E2B's API.
type apiError struct {
	Status  int    `json:"code"`
	Message string `json:"message"`
}

func (e *apiError) Error() string { return e.Message }

func errorf(status int, format string, args ...any) *apiError {
	return &apiError{status, fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error { return errorf(http.StatusBadRequest, format, args...) }

var (
	// errNotFound is also what a key is told of another's sandbox. The SDKs know these words.
	errNotFound     = errorf(http.StatusNotFound, "the sandbox was not found: it has ended, or this key never had it")
	errShuttingDown = errorf(http.StatusServiceUnavailable, "the server is shutting down")
	errNoSnapshot   = errorf(http.StatusNotFound, "this key has no such snapshot")
	errTooFast      = errorf(http.StatusTooManyRequests, "this key has made more requests than its requests_per_second permits")
)

// statuses has the status for each code. Any other error is the server's own failure.
var statuses = map[wire.Code]int{
	wire.Invalid:     http.StatusBadRequest,
	wire.Denied:      http.StatusBadRequest,
	wire.Permission:  http.StatusForbidden,
	wire.NotFound:    http.StatusNotFound,
	wire.Conflict:    http.StatusConflict,
	wire.Exists:      http.StatusConflict,
	wire.Limit:       http.StatusTooManyRequests,
	wire.Unsupported: http.StatusNotImplemented,
	wire.NoRoom:      http.StatusServiceUnavailable,
	wire.NoSpace:     http.StatusInsufficientStorage,
}

// toAPIError returns what to tell the caller of an error.
func toAPIError(err error) *apiError {
	if e, ok := errors.AsType[*apiError](err); ok {
		return e
	}
	if errors.Is(err, wire.Ended) || errors.Is(err, client.ErrNotFound) {
		return errNotFound
	}
	return &apiError{cmp.Or(statuses[wire.CodeOf(err)], http.StatusInternalServerError), err.Error()}
}
