package gateway

import (
	"bytes"
	"errors"
	"io"
	"net/http"

	"github.com/paddock-sandbox/paddock/internal/gateway/gitpush"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func (x *exchange) readPush(r *http.Request) (*gitpush.Push, error) {
	head, err := x.peek(r, gitpush.MaxHead)
	if err != nil {
		return nil, err
	}
	push, err := gitpush.Read(bytes.NewReader(head))
	if codingOf(r.Header, "Content-Encoding") != "" {
		err = errors.New("it is compressed")
	}
	if err != nil {
		return nil, x.deny(r.Context(), x.target, plan.DenyUninspectable, "%s", gitpush.Unreadable(err))
	}
	push.Head = nil // the request's body has it
	return push, nil
}

// rejectPush refuses each ref as a server would, since git shows nothing of an HTTP
// error's body at this point.
func (x *exchange) rejectPush(w http.ResponseWriter, r *http.Request, why error) {
	_, _ = io.Copy(io.Discard, r.Body) // git reads nothing until it has sent its pack
	w.Header().Set("Content-Type", "application/x-git-receive-pack-result")
	x.push.Reject(w, "paddock: "+why.Error())
}
