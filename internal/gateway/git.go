package gateway

import (
	"bytes"
	"context"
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
		return nil, x.denyUnreadablePush(r.Context(), err)
	}
	push.Head = nil // the request's body has it
	return push, nil
}

func (s *session) denyUnreadablePush(ctx context.Context, why error) error {
	return s.deny(ctx, s.target, plan.DenyUninspectable, "this push cannot be checked against push_branches, because %v; push fewer refs, unsigned, with git itself", why)
}

// rejectPush refuses each ref as a server would, since git shows nothing of an HTTP
// error's body at this point.
func (x *exchange) rejectPush(w http.ResponseWriter, r *http.Request, why error) {
	_, _ = io.Copy(io.Discard, r.Body) // git reads nothing until it has sent its pack
	w.Header().Set("Content-Type", "application/x-git-receive-pack-result")
	x.push.Reject(w, "paddock: "+why.Error())
}
