package gateway

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxAsks bounds the requests for hosts that wait for an answer.
const maxAsks = 16

// serveAsk passes the workload's request for a host to the supervisor, and answers when that has.
func (s *httpSession) serveAsk(w http.ResponseWriter, r *http.Request) {
	host, found := strings.CutPrefix(r.URL.Path, plan.RequestPath)
	if !found || r.Method != http.MethodPost {
		http.Error(w, "paddock: "+plan.RequestHint("HOST[:PORT]"), http.StatusBadRequest)
		return
	}
	reason, err := io.ReadAll(http.MaxBytesReader(w, r.Body, proto.MaxAskReason))
	if err != nil {
		http.Error(w, fmt.Sprintf("paddock: the reason must be whole, and at most %d bytes", proto.MaxAskReason), http.StatusRequestEntityTooLarge)
		return
	}
	if !s.asks.TryAcquire(1) {
		http.Error(w, fmt.Sprintf("paddock: %d requests for hosts are waiting, which is the limit", maxAsks), http.StatusTooManyRequests)
		return
	}
	defer s.asks.Release(1)
	answer, err := proto.OpAsk.Call(r.Context(), s.supervisor, proto.Ask{Host: host, Reason: string(reason)})
	switch {
	case err == nil:
		fmt.Fprintln(w, "paddock:", answer)
	case errors.Is(err, wire.Invalid):
		http.Error(w, "paddock: "+err.Error(), http.StatusBadRequest)
	case errors.Is(err, wire.Limit):
		http.Error(w, "paddock: "+err.Error(), http.StatusTooManyRequests)
	default:
		http.Error(w, "paddock: "+err.Error(), http.StatusForbidden)
	}
}
