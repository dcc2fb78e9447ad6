package envd

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"connectrpc.com/connect"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// statuses are those by which the SDKs choose the right exception.
var statuses = map[wire.Code]int{
	wire.NotFound:    http.StatusNotFound,
	wire.Exists:      http.StatusConflict,
	wire.Permission:  http.StatusForbidden,
	wire.Denied:      http.StatusForbidden,
	wire.Invalid:     http.StatusBadRequest,
	wire.UnknownUser: http.StatusBadRequest,
	wire.NoCommand:   http.StatusBadRequest,
	wire.CannotRun:   http.StatusBadRequest,
	wire.Limit:       http.StatusTooManyRequests,
	wire.NoSpace:     http.StatusInsufficientStorage,
}

var connectCodes = map[int]connect.Code{
	http.StatusBadRequest:            connect.CodeInvalidArgument,
	http.StatusUnauthorized:          connect.CodeUnauthenticated,
	http.StatusForbidden:             connect.CodePermissionDenied,
	http.StatusNotFound:              connect.CodeNotFound,
	http.StatusConflict:              connect.CodeAlreadyExists,
	http.StatusRequestEntityTooLarge: connect.CodeResourceExhausted,
	http.StatusTooManyRequests:       connect.CodeResourceExhausted,
	http.StatusInsufficientStorage:   connect.CodeResourceExhausted,
	http.StatusNotImplemented:        connect.CodeUnimplemented,
	http.StatusBadGateway:            connect.CodeUnavailable,
	http.StatusServiceUnavailable:    connect.CodeUnavailable,
}

func codeOf(status int) connect.Code { return cmp.Or(connectCodes[status], connect.CodeInternal) }

// explain returns the status of an operation's error, and the error to show.
func explain(err error) (int, error) {
	code := wire.CodeOf(err)
	if code == wire.Ended || code == "" && !wire.IsRemote(err) {
		return http.StatusBadGateway, fmt.Errorf("the sandbox was killed or reached its end of life, or the connection to it was lost: %w", err)
	}
	return cmp.Or(statuses[code], http.StatusInternalServerError), err
}

func rpcError(err error) error {
	if _, coded := errors.AsType[*connect.Error](err); coded || err == nil ||
		errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err // Connect knows these
	}
	status, err := explain(err)
	return connect.NewError(codeOf(status), err)
}

func fail(w http.ResponseWriter, r *http.Request, err error) {
	status, err := explain(err)
	WriteError(w, r, status, err.Error())
}

// WriteError refuses a request to envd, in the form that its caller can read.
func WriteError(w http.ResponseWriter, r *http.Request, status int, message string) {
	if strings.HasPrefix(r.URL.Path, "/process.") || strings.HasPrefix(r.URL.Path, "/filesystem.") {
		_ = connect.NewErrorWriter(options).Write(w, r, connect.NewError(codeOf(status), errors.New(message)))
		return
	}
	writeJSON(w, status, struct {
		Code    int    `json:"code"`
		Message string `json:"message"`
	}{status, message})
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the caller has gone
}
