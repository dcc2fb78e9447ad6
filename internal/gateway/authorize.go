package gateway

import (
	"context"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/internal/gateway/usage"
	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// authorize asks the supervisor about r, whose body it may replace. If it succeeds,
// x.finish must be called.
func (x *exchange) authorize(r *http.Request) error {
	defer func() { x.head = nil }() // the body has it
	req := proto.Request{Target: x.target, Method: r.Method, Overrides: overrides(r.Header), Path: r.URL.EscapedPath(), TLS: x.secure}
	if req.Path == "" {
		req.Path = "/"
	}
	credential, guarded := x.plan.CredentialFor(x.target.Host, x.target.Port)
	if guarded && x.secure {
		if err := x.inspect(r, credential, &req); err != nil {
			return err
		}
	}

	// The call keeps its slot in g.requests even if the workload hangs up.
	grant, stream, err := proto.OpRequest.Open(context.WithoutCancel(r.Context()), x.supervisor, req)
	if err != nil {
		return err
	}
	if grant.Pending {
		grant = proto.Grant{}
		stop := context.AfterFunc(r.Context(), func() { _ = stream.Close() }) // withdraws it
		err = stream.Receive(&grant)
		stop()
	}
	switch {
	case err != nil:
	case grant.RetryAfter > 0:
		err = throttled{grant.Refusal, grant.RetryAfter}
	case grant.Refusal != "":
		err = grant.Refusal
	}
	if err != nil {
		_ = stream.Close()
		return err
	}

	x.grant, x.guarded, x.reports = grant, guarded, stream
	for _, secret := range grant.Secrets {
		x.secrets.add(secret)
	}
	// Other requests only repeat the usage of an earlier one.
	if credential.Metered && slices.ContainsFunc(req.Methods(), func(m string) bool { return strings.EqualFold(m, http.MethodPost) }) {
		x.meter = usage.NewMeter()
		r.Body = countedBody{r.Body, &x.uploaded}
	}
	return nil
}

// overrides returns the methods that a header asks the upstream to use. Servers in
// the manner of CGI cannot tell an underscore in a name from a hyphen.
func overrides(h http.Header) (methods []string) {
	for name, values := range h {
		switch strings.ToLower(strings.ReplaceAll(name, "_", "-")) {
		case "x-http-method-override", "x-http-method", "x-method-override":
			methods = append(methods, values...)
		}
	}
	slices.Sort(methods)
	return methods
}

// A throttled request would be allowed a little later.
type throttled struct {
	proto.Refusal
	wait time.Duration
}

func (t throttled) Unwrap() error { return t.Refusal }

// answered reports a reply. One that tells of usage is reported as it is read.
func (x *exchange) answered(res *http.Response) {
	if x.meter == nil || res.StatusCode/100 != 2 {
		x.settle(res.StatusCode)
		return
	}
	x.status = res.StatusCode
	res.Body = &meteredBody{ReadCloser: res.Body, exchange: x}
}

// withheld reports a reply that the workload will not get. It was paid for all the same.
func (x *exchange) withheld(res *http.Response) {
	if res.StatusCode/100 == 2 {
		x.status = http.StatusBadGateway
		x.finish()
	}
}

// settle ends the report of a request that used no tokens.
func (x *exchange) settle(status int) {
	x.status, x.meter = status, nil
	x.finish()
}

// finish has the request recorded. Only its first call counts.
func (x *exchange) finish() {
	if x.reports == nil {
		return
	}
	report := proto.Report{Status: x.status}
	if x.meter != nil {
		report.Usage = x.meter.Total(int(x.uploaded.Load()))
	}
	x.report(report)
	_ = x.reports.Close()
	x.reports = nil
}

func (x *exchange) report(r proto.Report) {
	if x.reports != nil && x.reports.Send(r) == nil {
		_ = x.reports.Receive(new(wire.None))
	}
}

// A meteredBody has tokens charged before the workload can read of them, so that its
// next request cannot get ahead of the budget.
type meteredBody struct {
	io.ReadCloser
	*exchange
	charged int
}

func (b *meteredBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	_, _ = b.meter.Write(p[:n])
	if used := b.meter.Reported(); err != nil {
		b.finish()
	} else if used.Tokens() > b.charged {
		b.charged = used.Tokens()
		b.report(proto.Report{Status: b.status, Usage: used, More: true})
	}
	return n, err
}

type countedBody struct {
	io.ReadCloser
	count *atomic.Int64
}

func (b countedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.count.Add(int64(n))
	return n, err
}
