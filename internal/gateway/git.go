package gateway

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/gateway/gitpush"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// movePushOffHTTP2 has git connect again after the request that begins a push, and so send its pack
// in HTTP/1.1. Debian 12's git hangs for good if an HTTP/2 window closes on a pack's last 2 KiB.
func (s *httpSession) movePushOffHTTP2(w http.ResponseWriter, r *http.Request) {
	if r.ProtoMajor == 2 && r.URL.RawQuery == "service=git-receive-pack" {
		s.targets.pushedTo.add(s.target)
		w.Header().Set("Connection", "close") // which HTTP/2 sends as GOAWAY
	}
}

// suitable returns a copy of protocols, without HTTP/2 if the client may be git in the middle of a push.
func (s *session) suitable(hello *tls.ClientHelloInfo, protocols []string) []string {
	mayPush := s.targets.pushedTo.has(s.target) && slices.Contains(hello.SupportedProtos, "http/1.1")
	return slices.DeleteFunc(slices.Clone(protocols), func(name string) bool { return mayPush && name == "h2" })
}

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
