package gateway

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/gateway/usage"
	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// fallbackHeader tells the workload which credential has answered, or why the fallback has not.
const fallbackHeader = "Paddock-Fallback"

var errOutage = errors.New("the request goes to its fallback")

// A retry is a request to a model, kept until it is known whether its fallback must take it. That
// is decided before the workload has any of a reply, so it gets one reply, and all from one provider.
type retry struct {
	plan.Fallback
	request *http.Request // as the workload sent it, but for the fallback's path
	body    []byte
	read    *usage.Request
	release func()

	timer    *time.Timer // nil if the first may take as long as it likes
	answered bool

	// These are set once the first has failed.
	grant  *grant
	report proto.Report
	// replay gives the workload that failure after all.
	replay func(http.ResponseWriter)
}

// keepForFallback prepares to send r again, unless only the first could answer it. Its body is in x.head.
func (x *exchange) keepForFallback(r *http.Request, c plan.Credential, read *usage.Request) error {
	rest, ok := strings.CutPrefix(r.URL.EscapedPath(), c.Fallback.FromPath)
	if !ok || read.Size() == 0 || x.model.socket || read.Background || read.Previous != "" {
		return nil
	}
	path := c.Fallback.ToPath + rest
	if name, renamed := c.Fallback.Models[x.model.endpoint.Model]; renamed {
		path = usage.WithModel(path, name)
	}
	again := r.Clone(r.Context())
	again.Host, again.URL.RawPath = strings.TrimSuffix(c.Fallback.To.String(), ":443"), path
	again.URL.Path, _ = url.PathUnescape(path) // its parts were escaped
	// These are about the first's account.
	injection, _ := c.InjectionFor(x.target)
	for _, name := range []string{injection.Header, "Authorization", "Cookie", "OpenAI-Organization", "OpenAI-Project", "X-Goog-User-Project", "X-Amz-Content-Sha256"} {
		again.Header.Del(name)
	}

	release, err := x.reserve(r.Context(), x.target, plan.Size(len(x.head))+connectionCost)
	if err != nil {
		return err
	}
	x.retry = &retry{Fallback: *c.Fallback, request: again, body: x.head, read: read, release: sync.OnceFunc(release)}
	if cap(x.head) > len(x.head)+1 { // its length was not known
		x.retry.body = bytes.Clone(x.head)
	}
	return nil
}

// limitWait returns r with a context that ends if the first is too slow to answer.
func (t *retry) limitWait(r *http.Request) (*http.Request, context.CancelFunc) {
	if t == nil || t.After == 0 {
		return r, func() {}
	}
	ctx, cancel := context.WithCancel(r.Context())
	t.timer = time.AfterFunc(t.After, cancel)
	return r.WithContext(ctx), cancel
}

// timedOut stops the timer, and reports whether that was too late.
func (t *retry) timedOut() bool { return t.timer != nil && !t.timer.Stop() }

// checkReply returns errOutage if the fallback is to take the request. The reply has been scrubbed.
func (x *exchange) checkReply(res *http.Response) error {
	t := x.retry
	if t == nil {
		return nil
	}
	var start []byte
	if res.StatusCode >= http.StatusBadRequest {
		start, _ = io.ReadAll(io.LimitReader(res.Body, usage.MaxError)) // the next read meets any error again
		res.Body = &heldBody{head: start, ReadCloser: res.Body, sent: func() {}}
	}
	if t.timedOut() {
		x.giveUpOnFirst(fmt.Errorf("no reply within %s", plan.FormatDuration(t.After)))
		return errOutage
	}
	outage := usage.OutageOf(res.StatusCode, start)
	if outage == usage.NoOutage {
		t.body = nil
		t.release()
		return nil
	}
	t.grant, x.grant = x.grant, nil
	t.report = proto.Report{Status: res.StatusCode, Outage: string(outage)}
	t.replay = func(w http.ResponseWriter) {
		maps.Copy(w.Header(), res.Header)
		w.Header().Del("Content-Length")
		w.WriteHeader(res.StatusCode)
		_, _ = w.Write(start)
	}
	return errOutage
}

// fallsBack reports whether the fallback is to take a request that has failed with err.
// Paddock's own refusals are final, and so is a reply that has been withheld.
func (x *exchange) fallsBack(err error) bool {
	t := x.retry
	switch {
	case t == nil, t.answered, statusOf(err) == http.StatusForbidden:
		return false
	case t.timedOut():
		err = fmt.Errorf("no reply within %s", plan.FormatDuration(t.After))
	}
	x.giveUpOnFirst(err)
	return true
}

// giveUpOnFirst notes that there was no reply. The first may have done the work all the same, and so is charged for it.
func (x *exchange) giveUpOnFirst(cause error) {
	t := x.retry
	t.grant, x.grant = x.grant, nil
	t.report = proto.Report{Status: http.StatusBadGateway, Outage: string(usage.Down)}
	t.report.Usage.Estimated = x.model != nil && x.model.connected.Load()
	t.replay = func(w http.ResponseWriter) { x.writeError(w, cause) }
}

// fallBack sends the request to the fallback, if the first has failed.
func (x *exchange) fallBack(w http.ResponseWriter) {
	t := x.retry
	if t == nil || t.grant == nil {
		return
	}
	second := &exchange{httpSession: x.sessionFor(t.To), release: func() {}, retried: t}
	r := t.request
	r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(t.body)), int64(len(t.body)), nil
	r.Header.Del("Expect")
	if name, renamed := t.Models[t.read.Model]; renamed {
		editBody(r, t.read.Size(), t.read.Rename(name))
	}
	if credential, _ := x.plan.Credential(t.Credential); credential.SignsForAWS() {
		// This stands for the signature of the workload's SDK, which is for another host.
		r.Header.Set("Authorization", "AWS4-HMAC-SHA256 Credential=key/date/"+plan.BedrockRegion(t.To.Host)+"/bedrock/aws4_request")
	}

	x.release()
	err := second.authorize(r)
	defer second.release()
	t.body = nil
	t.release()
	if err != nil {
		if t.grant != nil { // the supervisor has not been asked
			t.grant.report(t.report)
		}
		why := fmt.Appendf(nil, "not used: %.1000v", err)
		x.scrubber.mask(why)
		w.Header().Set(fallbackHeader, string(why))
		t.replay(w)
		return
	}
	w.Header().Set(fallbackHeader, t.Credential)
	second.send(w, r)
}

// ask reports the first's failure, and asks on the same stream for the fallback.
func (t *retry) ask(ctx context.Context, req proto.Request) (proto.RequestDecision, *grant, error) {
	first, report := t.grant, t.report
	t.grant, report.Fallback = nil, &req
	if err := first.stream.Send(report); err != nil {
		_ = first.stream.Close()
		return proto.RequestDecision{}, nil, err
	}
	return first.await(ctx, proto.RequestDecision{Pending: true})
}

// sessionFor returns a session for the fallback's host, whose connections end with the workload's, or when that host is withdrawn.
func (s *httpSession) sessionFor(target proto.Target) *httpSession {
	if target == s.target {
		return s
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fallback == nil || s.fallback.connCtx.Err() != nil {
		ctx, remove := s.sessions.add(s.connCtx, target)
		context.AfterFunc(ctx, remove)
		second := &session{gateway: s.gateway, target: target, socket: s.socket, client: s.client}
		s.fallback = &httpSession{session: second, intercepted: true, secure: true, connCtx: ctx}
	}
	return s.fallback
}
