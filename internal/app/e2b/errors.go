package e2b

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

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
	errNotFound    = errorf(http.StatusNotFound, "the sandbox was not found: it has ended, or this key never had it")
	errNoSnapshot  = errorf(http.StatusNotFound, "this key has no such snapshot")
	errTooFast     = errorf(http.StatusTooManyRequests, "this key has made more requests than its requests_per_second permits")
	errKeepsMemory = invalid("dropping a paused sandbox's memory is not supported: take a snapshot without memory, and create a sandbox from that")
)

// statuses has the status for each code. Any other error is the server's own failure.
var statuses = map[wire.Code]int{
	wire.Invalid:     http.StatusBadRequest,
	wire.Denied:      http.StatusBadRequest,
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
