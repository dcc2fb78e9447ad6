package gateway

import (
	"io"
	"net/http"
	"sync/atomic"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// reportReply reports a reply at once, or as it is read if it may say how many tokens were used.
func (x *exchange) reportReply(res *http.Response) {
	if x.tokenMeter == nil || res.StatusCode/100 != 2 {
		x.finishUnmetered(res.StatusCode)
		return
	}
	x.status = res.StatusCode
	res.Body = &meteredBody{ReadCloser: res.Body, exchange: x}
}

// reportWithheld reports a reply that the workload will not get. Its tokens are still charged.
func (x *exchange) reportWithheld(res *http.Response) {
	if res.StatusCode/100 == 2 {
		x.status = http.StatusBadGateway
		x.finish()
	}
}

// finishUnmetered ends the report of a request that used no tokens.
func (x *exchange) finishUnmetered(status int) {
	x.status, x.tokenMeter = status, nil
	x.finish()
}

// finish has the request recorded. Only its first call counts.
func (x *exchange) finish() {
	if x.reports == nil {
		return
	}
	report := proto.Report{Status: x.status}
	if x.tokenMeter != nil {
		report.Usage = x.tokenMeter.Total(int(x.uploaded.Load()))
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

// A meteredBody reports tokens before the workload can read the reply that used them,
// so that its next request is judged against an up-to-date budget.
type meteredBody struct {
	io.ReadCloser
	*exchange
	charged int
}

func (b *meteredBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	_, _ = b.tokenMeter.Write(p[:n])
	if used := b.tokenMeter.Reported(); err != nil {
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
