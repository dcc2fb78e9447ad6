package gateway

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/paddock-sandbox/paddock/internal/gateway/gitpush"
	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
)

// halfCloseTimeout is how long a plain request outlives the end of its client's
// input. Such a client may be gone, or may be netcat awaiting the reply.
const halfCloseTimeout = time.Minute

// An exchange is one request on its way to the upstream, and the reply.
type exchange struct {
	*httpSession
	decision proto.RequestDecision
	// scrub is set if the upstream knows a secret, which it may repeat in the reply to
	// any request, even one that did not carry it.
	scrub    bool
	scrubber scrubber

	// What was read of the request to judge it.
	head    []byte
	release func() // gives back the room that head takes
	push    *gitpush.Push

	grant      *grant // nil unless the supervisor awaits a report
	status     int
	downloaded summary.Package
	model      *modelCall // nil unless the request may use tokens

	retry   *retry // nil unless a fallback could take the request
	retried *retry // nil unless this is that fallback's exchange
}

// forward sends r upstream and streams the reply back.
func (s *httpSession) forward(w http.ResponseWriter, r *http.Request) {
	x := &exchange{httpSession: s, release: func() {}}
	r = r.WithContext(r.Context()) // the server still needs the original body
	err := x.authorize(r)
	defer x.release()
	if x.retry != nil {
		defer x.retry.release()
	}
	if err != nil {
		if statusOf(err) == http.StatusForbidden && x.push.WantsStatus() {
			x.rejectPush(w, r, err)
		} else {
			s.writeError(w, err)
		}
		return
	}
	x.send(w, r)
	x.fallBack(w)
}

// send is the rest of forward, for a request that has been authorised.
func (x *exchange) send(w http.ResponseWriter, r *http.Request) {
	s := x.httpSession
	defer x.finish()
	if !s.intercepted && !s.secure && r.ProtoMajor == 1 {
		ctx, cancel := cancelLater(r.Context(), halfCloseTimeout)
		defer cancel()
		r = r.WithContext(ctx)
	}
	fail := func(w http.ResponseWriter, _ *http.Request, err error) {
		// The transport closes a connection whose write was refused, and may report only that.
		if refusal := s.checkBytesBudget(s.sent.Load()); refusal != "" && errors.Is(err, net.ErrClosed) {
			err = refusal
		}
		if errors.Is(err, errOutage) || r.Context().Err() == nil && x.fallsBack(err) {
			return
		}
		if r.Context().Err() == nil { // otherwise the workload has left, and gets no status
			err = s.explainFailure(r.Context(), err)
			x.finishWith(statusOf(err))
		}
		s.writeError(w, err)
	}
	transport := s.transportFor(r)
	if answered, err := x.answerAsOf(w, r); err != nil {
		fail(w, r, err)
		return
	} else if answered {
		return
	}

	reply := &replyWriter{ResponseWriter: w, exchange: x}
	if r.ProtoMajor == 1 && r.ContentLength != 0 {
		reply.uploading.Store(true)
		r.Body = uploadBody{r.Body, &reply.uploading}
	}
	proxy := &httputil.ReverseProxy{Rewrite: x.rewrite, Transport: transport, BufferPool: &copyBuffers, ErrorHandler: fail, ErrorLog: discardLog}
	proxy.ModifyResponse = func(res *http.Response) error {
		s.certificateAsked.Store(false)
		if x.retry != nil {
			x.retry.answered = res.StatusCode < http.StatusInternalServerError
		}
		if x.scrub {
			if err := scrubResponse(res, x.scrubber); err != nil {
				x.reportWithheld(res)
				return err
			}
		}
		if err := x.checkReply(res); err != nil {
			return err
		}
		proxy.FlushInterval = flushInterval(res.ContentLength)
		x.downloaded = s.registries.Observe(x.registryRequest(r), res)
		x.reportReply(res)
		if prefix, ok := x.plan.GitHubAPIAt(x.target); ok && x.intercepted && x.secure {
			x.restoreGitHubNames(res, transport, prefix)
		}
		return nil
	}
	limited, cancel := x.retry.limitWait(r)
	defer cancel()
	proxy.ServeHTTP(reply, limited)
	reply.scrubHeader() // now it holds the trailers
}

// flushInterval says how long the start of a reply of some length may wait for the rest.
func flushInterval(length int64) time.Duration {
	switch {
	case length == 0:
		return 0 // it stays one HTTP/2 frame, which is how gRPC reports errors
	case length > 0 && length <= chunkSize:
		return 5 * time.Millisecond // it has probably all arrived, and can go in one write
	}
	return -1
}

// rewrite addresses the request to the target, adds its credential, and undoes
// ReverseProxy's changes to the forwarding headers, since the gateway is transparent.
func (x *exchange) rewrite(r *httputil.ProxyRequest) {
	out := r.Out
	out.URL.Scheme, out.URL.Host, out.URL.User = "http", x.target.String(), nil
	if x.secure {
		out.URL.Scheme = "https"
	}
	out.Host, out.URL.RawQuery = cmp.Or(x.decision.Host, out.Host), cmp.Or(x.decision.Query, r.In.URL.RawQuery)
	out.Trailer = r.In.Trailer // filled in when the body ends
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values, ok := r.In.Header[name]; ok {
			out.Header[name] = values
		}
	}
	if upgradeOf(out.Header) == "" {
		out.Header.Del("Connection")
		out.Header.Del("Upgrade")
	}
	if x.scrub {
		askForPlainReply(out.Header)
	}
	maps.Copy(out.Header, x.decision.Header)
}

// upgradeOf returns the protocol that a request wants to switch to, in lower case.
// Offers of HTTP/2 and TLS do not count, and are not passed on: they would carry
// further requests unseen, and clients do without them.
func upgradeOf(h http.Header) string {
	upgrade := strings.ToLower(h.Get("Upgrade"))
	if !httpguts.HeaderValuesContainsToken(h["Connection"], "upgrade") ||
		strings.Contains(upgrade, "h2") || strings.Contains(upgrade, "http/") || strings.Contains(upgrade, "tls") {
		return ""
	}
	return upgrade
}

// cancelLater returns a context that ends some time after ctx.
func cancelLater(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	later, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		select {
		case <-time.After(d):
			cancel()
		case <-later.Done():
		}
	})
	return later, func() { stop(); cancel() }
}

// A replyWriter makes the final changes to every header that goes to the workload,
// including those of informational replies.
type replyWriter struct {
	http.ResponseWriter
	exchange  *exchange
	uploading atomic.Bool // an HTTP/1 request's body has not ended
}

func (w *replyWriter) WriteHeader(status int) {
	w.scrubHeader()
	h := w.Header()
	if status >= http.StatusOK {
		for _, name := range []string{"Content-Type", "Date"} {
			if _, ok := h[name]; !ok {
				h[name] = nil // stops net/http from adding its own
			}
		}
		if w.uploading.Load() {
			// Otherwise the server would discard the rest of the body, which the
			// upstream may still be reading, to get to the next request.
			h.Set("Connection", "close")
		}
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *replyWriter) scrubHeader() {
	if w.exchange.scrub {
		w.exchange.scrubber.header(w.Header())
	}
}

// Unwrap lets http.ResponseController flush and hijack.
func (w *replyWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// An uploadBody clears a flag when it ends.
type uploadBody struct {
	io.ReadCloser
	uploading *atomic.Bool
}

func (b uploadBody) Read(p []byte) (int, error) {
	// The transport reads once past the end. By then the reply may have begun, and the
	// server have closed the body, and an error would make the transport cut that reply.
	if !b.uploading.Load() {
		return 0, io.EOF
	}
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		b.uploading.Store(false)
	}
	return n, err
}

// chunkSize is how much of a body is handled at once: one full TLS record.
const chunkSize = 16 << 10

var copyBuffers bufferPool

type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Get() []byte {
	if buf, ok := p.pool.Get().(*[chunkSize]byte); ok {
		return buf[:]
	}
	return make([]byte, chunkSize)
}

func (p *bufferPool) Put(buf []byte) { p.pool.Put((*[chunkSize]byte)(buf)) }
