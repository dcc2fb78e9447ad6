package envd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"connectrpc.com/connect"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// statusOf returns the HTTP status by which the SDKs choose the right exception.
func statusOf(err error) int {
	code := wire.CodeOf(err)
	switch code {
	case wire.NotFound:
		return http.StatusNotFound
	case wire.Exists:
		return http.StatusConflict
	case wire.Permission, wire.Denied:
		return http.StatusForbidden
	case wire.Invalid, wire.UnknownUser, wire.NoCommand, wire.CannotRun:
		return http.StatusBadRequest
	case wire.Limit:
		return http.StatusTooManyRequests
	case wire.NoSpace:
		return http.StatusInsufficientStorage
	case wire.Ended:
		return http.StatusBadGateway
	}
	if wire.IsRemote(err) || code != "" {
		return http.StatusInternalServerError
	}
	return http.StatusBadGateway
}

func codeOf(status int) connect.Code {
	switch status {
	case http.StatusBadRequest:
		return connect.CodeInvalidArgument
	case http.StatusUnauthorized:
		return connect.CodeUnauthenticated
	case http.StatusForbidden:
		return connect.CodePermissionDenied
	case http.StatusNotFound:
		return connect.CodeNotFound
	case http.StatusConflict:
		return connect.CodeAlreadyExists
	case http.StatusRequestEntityTooLarge, http.StatusTooManyRequests, http.StatusInsufficientStorage:
		return connect.CodeResourceExhausted
	case http.StatusNotImplemented:
		return connect.CodeUnimplemented
	case http.StatusBadGateway, http.StatusServiceUnavailable:
		return connect.CodeUnavailable
	}
	return connect.CodeInternal
}

// explain returns the status of an operation's error, and the error to show.
func explain(err error) (int, error) {
	status := statusOf(err)
	if status == http.StatusBadGateway {
		err = fmt.Errorf("the connection to the sandbox was lost: %w", err)
	}
	return status, err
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
