package e2b

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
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
		"POST /sandboxes":                      s.create,
		"POST /v2/sandboxes":                   s.create,
		"GET /sandboxes":                       s.list,
		"GET /v2/sandboxes":                    s.list,
		"GET /sandboxes/{id}":                  s.on(s.get),
		"DELETE /sandboxes/{id}":               s.on(s.kill),
		"POST /sandboxes/{id}/connect":         s.on(s.connect),
		"POST /v2/sandboxes/{id}/connect":      s.on(s.connect),
		"POST /sandboxes/{id}/resume":          s.on(s.connect),
		"POST /sandboxes/{id}/timeout":         s.on(s.setTimeout),
		"POST /sandboxes/{id}/pause":           s.on(s.pause),
		"GET /sandboxes/{id}/metrics":          s.on(s.metrics),
		"POST /sandboxes/{id}/fork":            s.on(s.fork),
		"POST /sandboxes/{id}/snapshots":       s.on(s.snapshot),
		"GET /snapshots":                       s.listSnapshots,
		"DELETE /templates/{id}":               s.deleteSnapshot,
		"GET /templates/aliases/{name}":        s.findTemplate,
		"GET /sandboxes/{id}/patch":            s.patch,
		"POST /sandboxes/{id}/verify":          s.on(s.verify),
		"GET /sandboxes/{id}/record":           s.record,
		"GET /sandboxes/{id}/record/{file...}": s.record,

		"PUT /sandboxes/{id}/network":          lacking("a sandbox's network is fixed when it is created"),
		"PUT /sandboxes/{id}/paused-retention": lacking("a paused sandbox is kept until its template's limits.timeout"),
		"POST /v3/templates":                   lacking("build an image with your usual tools, and give its reference as the template"),
		"/secrets":                             lacking("the operator gives templates their credentials"),
		"/volumes":                             lacking("the operator gives templates their volumes"),
		"/":                                    lacking("Paddock's manual lists the routes that are"),
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			c := &call{Request: r, w: w}
			err := s.admit(c)
			if err == nil {
				err = handle(c)
			}
			if err != nil {
				s.fail(c, err)
			}
		})
	}
	return mux
}

func lacking(advice string) func(*call) error {
	return func(c *call) error {
		return refuse(http.StatusNotImplemented, "%.20s %.200s is not supported: %s", c.Method, c.URL.EscapedPath(), advice)
	}
}

var errTooFast = refuse(http.StatusTooManyRequests, "this key has made more requests than its requests_per_second permits")

// admit finds a call's key and reads its body.
func (s *Server) admit(c *call) (err error) {
	var known bool
	if c.key, known = s.Keys.Find(c.Header.Get("X-API-Key")); !known {
		return refuse(http.StatusUnauthorized, "the X-API-Key header is missing, or holds no key of this server's; set E2B_API_KEY")
	}
	if !c.key.Allow() {
		c.w.Header().Set("Retry-After", "1")
		return errTooFast
	}
	conn := http.NewResponseController(c.w)
	_ = conn.SetReadDeadline(time.Now().Add(bodyTimeout)) // every real connection can
	c.body, err = io.ReadAll(http.MaxBytesReader(c.w, c.Body, int64(maxBody)))
	if _, large := errors.AsType[*http.MaxBytesError](err); large {
		return refuse(http.StatusRequestEntityTooLarge, "the request is larger than the limit of %s", maxBody)
	} else if err != nil {
		return invalid("the request could not be read: %v", err)
	}
	_ = conn.SetReadDeadline(time.Time{})
	return nil
}

// on is for the routes of a sandbox that has not ended.
func (s *Server) on(handle func(*call, *tenancy) error) func(*call) error {
	return func(c *call) error {
		t, err := s.find(c.Context(), c.key, c.PathValue("id"))
		if err != nil {
			return err
		}
		return handle(c, t)
	}
}

// decode reads a JSON object, which may be absent, into the struct at v. A field that
// v lacks is an error, unless it says nothing: SDKs send many as null or empty.
func decode(data []byte, v any) error {
	var fields map[string]json.RawMessage
	if len(bytes.TrimSpace(data)) > 0 {
		if err := json.Unmarshal(data, &fields); err != nil {
			return invalid("a JSON object was expected: %v", err)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		one, _ := json.Marshal(map[string]json.RawMessage{name: fields[name]}) // which also compacts it
		decoder := json.NewDecoder(bytes.NewReader(one))
		decoder.DisallowUnknownFields()
		err := decoder.Decode(v)
		if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			return invalid("the field %.100q cannot take that %.100s", name, mistyped.Value)
		} else if _, nested := errors.AsType[*refusal](err); nested {
			return err
		} else if err != nil && !isBlank(fields[name]) {
			return invalid("the field %.100s is not supported", strings.TrimPrefix(err.Error(), "json: unknown field "))
		}
	}
	return nil
}

func isBlank(value []byte) bool {
	return slices.Contains([]string{"null", "{}", "[]"}, string(bytes.Join(bytes.Fields(value), nil)))
}

// reply sends a status, with v as JSON unless it is nil.
func (c *call) reply(status int, v any) error {
	if v != nil {
		c.w.Header().Set("Content-Type", "application/json")
	}
	c.w.WriteHeader(status)
	if v != nil {
		_ = json.NewEncoder(c.w).Encode(v) // the caller may have gone
	}
	return nil
}

// A refusal is an error as E2B's API words one.
type refusal struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (r *refusal) Error() string { return r.Message }

func refuse(status int, format string, args ...any) *refusal {
	return &refusal{status, fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error { return refuse(http.StatusBadRequest, format, args...) }

// errNotFound is also what a key is told of another's sandbox. The SDKs know these words.
var errNotFound = refuse(http.StatusNotFound, "the sandbox was not found: it has ended, or this key never had it")

func explain(err error) *refusal {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r
	}
	if errors.Is(err, client.ErrNotFound) {
		return errNotFound
	}
	status := http.StatusInternalServerError
	switch wire.CodeOf(err) {
	case wire.Ended:
		return errNotFound
	case wire.NotFound:
		return errNoSnapshot
	case wire.Invalid, wire.Denied:
		status = http.StatusBadRequest
	case wire.Conflict, wire.Exists:
		status = http.StatusConflict
	case wire.Limit:
		status = http.StatusTooManyRequests
	case wire.Unsupported:
		status = http.StatusNotImplemented
	case wire.NoRoom:
		status = http.StatusServiceUnavailable
	case wire.NoSpace:
		status = http.StatusInsufficientStorage
	}
	return &refusal{status, err.Error()}
}

func (s *Server) fail(c *call, err error) {
	r := explain(err)
	if r.Code == http.StatusInternalServerError && !errors.Is(err, context.Canceled) {
		s.Log.Error("a request failed", "route", c.Pattern, "key", cmp.Or(c.key, new(apikey.Key)).Name, "error", err)
	}
	_ = c.reply(r.Code, r)
}
