package gateway

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/paddock-sandbox/paddock/internal/gateway/usage"
	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A modelCall is what is known of a request to a model's API, to count its tokens.
type modelCall struct {
	endpoint usage.Endpoint
	// request is the one that the supervisor was asked about.
	request    *proto.Request
	socket     bool // it opens a WebSocket, whose turns are counted one by one
	background bool
	hideUsage  bool // the gateway, and not the workload, has asked for a stream's usage

	connected atomic.Bool  // so the upstream may have got it
	meter     *usage.Meter // nil until there is a reply
}

// describeForModel adds to req what the request may cost, and prepares to count what it does.
func (x *exchange) describeForModel(r *http.Request, c plan.Credential, req *proto.Request) error {
	if c.Provider == "gemini" && strings.HasPrefix(req.Path, "//ws/") { // as its SDKs write it, and no rule would permit
		r.URL.Path, r.URL.RawPath, req.Path = r.URL.Path[1:], req.Path[1:], req.Path[1:]
	}
	m := &modelCall{endpoint: usage.EndpointAt(req.Path), request: req}
	x.model = m
	isPost := slices.ContainsFunc(req.Methods(), func(method string) bool { return strings.EqualFold(method, http.MethodPost) })
	switch {
	case upgradeOf(r.Header) != "":
		m.socket, req.Unbounded = m.endpoint.Turns, !m.endpoint.Turns
		if !isPost {
			return nil
		}
	case !isPost:
		m.endpoint.Kind = usage.Poll
	}
	if m.endpoint.Kind == usage.Poll {
		return nil
	}

	body, read, err := x.readForModel(r, m.endpoint)
	if err != nil {
		return err
	}
	req.Reserve = body.Bound(int(r.ContentLength), x.responses.tokensOf(body.Previous))
	req.Unbounded = req.Unbounded || body.Unbounded()
	req.Unreadable = !read || body.HidesChoices()
	m.background = body.Background
	if c.Fallback != nil && read && r.Method == http.MethodPost {
		if err := x.keepForFallback(r, c, body); err != nil {
			return err
		}
	}
	// Another server may not know the option, unless the client uses it too. OpenRouter always
	// sends usage, and a signature for AWS covers the body.
	mayAsk := c.Provider == "openai" || body.StreamOptions && c.Provider != "openrouter" && req.AWS == nil
	if edit, needed := body.AskForUsage(); needed && mayAsk {
		editBody(r, body.Size(), edit)
		m.hideUsage = true
	}
	trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { m.connected.Store(true) }}
	*r = *r.WithContext(httptrace.WithClientTrace(r.Context(), trace))
	return nil
}

// meterReply has a successful reply counted as it is read.
func (x *exchange) meterReply(res *http.Response) {
	m := x.model
	x.status, m.meter = res.StatusCode, usage.NewMeter(res.Header)
	res.Body = &meteredBody{ReadCloser: res.Body, exchange: x}
	if m.hideUsage {
		res.Body = &streamWithoutUsage{Closer: res.Body, in: bufio.NewReaderSize(res.Body, chunkSize)}
		res.Header.Del("Content-Length")
		res.ContentLength = -1
	}
}

// finishMetered ends the report of a request to a model, or leaves that to a later poll.
func (x *exchange) finishMetered() {
	m, report := x.model, proto.Report{Status: x.status}
	switch {
	case m.meter == nil:
		report.Usage.Estimated = m.connected.Load()
	case m.endpoint.Kind == usage.Poll:
		x.responses.settle(x.target, m.meter)
	case m.background && m.meter.Running() && m.meter.ID != "":
		report.Usage, report.More, report.Deferred = m.meter.Usage(), true, true
		x.grant.report(report)
		x.responses.await(backgroundResponse{*x.grant, x.target, m.meter.ID, report})
		return
	default:
		report.Usage = m.meter.Usage()
		x.responses.remember(m.meter)
	}
	x.grant.report(report)
}

// A meteredBody reports final counts before the workload can read them. A workload may exit as soon as it
// has, and a request with no report keeps its whole reservation.
type meteredBody struct {
	io.ReadCloser
	*exchange
	reported summary.ModelUsage
}

func (b *meteredBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	meter := b.model.meter
	_, _ = meter.Write(p[:n])
	if errors.Is(err, io.EOF) {
		meter.End()
	}
	used := meter.Usage()
	switch {
	case err != nil:
		b.finish()
	case b.grant == nil, used.Estimated, used == b.reported:
	case b.model.endpoint.Kind == usage.Poll:
		b.responses.settle(b.target, meter)
	default:
		b.reported = used
		b.responses.remember(meter)
		b.grant.report(proto.Report{Status: b.status, Usage: used, More: true})
	}
	return n, err
}

// A streamWithoutUsage leaves out the chunk that [usage.Request.AskForUsage] brings. That has no choices,
// and clients that did not ask for it expect one in each.
type streamWithoutUsage struct {
	io.Closer
	in   *bufio.Reader
	line []byte
	err  error
}

func (s *streamWithoutUsage) Read(p []byte) (int, error) {
	for len(s.line) == 0 && s.err == nil {
		s.line, s.err = s.in.ReadSlice('\n')
		if errors.Is(s.err, bufio.ErrBufferFull) {
			s.err = nil
		} else if isUsageChunk(s.line) {
			s.line = nil
		}
	}
	if len(s.line) == 0 {
		return 0, s.err
	}
	n := copy(p, s.line)
	s.line = s.line[n:]
	return n, nil
}

func isUsageChunk(line []byte) bool {
	data, ok := bytes.CutPrefix(line, []byte("data:"))
	if !ok || !bytes.Contains(data, []byte(`"prompt_tokens"`)) {
		return false
	}
	var chunk struct {
		Choices []json.RawMessage
		Usage   *struct{}
	}
	return json.Unmarshal(data, &chunk) == nil && len(chunk.Choices) == 0 && chunk.Usage != nil
}
