package gateway

import (
	"io"
	"net/http"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
)

// reportReply reports a reply at once, or as it is read if it may say how many tokens were used.
func (x *exchange) reportReply(res *http.Response) {
	if x.model != nil && res.StatusCode/100 == 2 {
		x.meterReply(res)
		return
	}
	if conn, ok := res.Body.(io.ReadWriteCloser); ok && x.model != nil && x.model.socket && res.StatusCode == http.StatusSwitchingProtocols {
		res.Body = x.meterSocket(conn, x.model)
	}
	x.model = nil
	x.finishWith(res.StatusCode)
}

// reportWithheld reports a reply that the workload will not get. Its tokens are still charged.
func (x *exchange) reportWithheld(res *http.Response) {
	if res.StatusCode/100 != 2 {
		x.model = nil
	}
}

func (x *exchange) finishWith(status int) {
	x.status = status
	x.finish()
}

// finish has the request recorded. Only its first call counts.
func (x *exchange) finish() {
	if x.grant == nil {
		return
	}
	if x.model != nil {
		x.finishMetered()
	} else {
		x.grant.report(proto.Report{Status: x.status, Package: x.downloaded})
	}
	x.grant = nil
}
