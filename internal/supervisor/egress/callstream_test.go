package egress

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestEachRequestOnAStreamIsJudgedAnew(t *testing.T) {
	o := withCredential("a.test")
	var access *liveAccess
	o.configure = func(c *handlerConfig) {
		access = newLiveAccess(plan.Access{Plan: c.Plan})
		c.Access = access
	}
	s, client := impersonate(t, o)
	secure := gateway.Request{Target: gateway.Target{Host: "a.test", Port: 443}, Method: http.MethodGet, Path: "/", TLS: true}
	decision, stream, err := gateway.OpRequest.Open(t.Context(), client, secure)
	equal(t, "error", err, nil)
	defer stream.Close()
	equal(t, "first secret", strings.Join(decision.Secrets, ""), secret)
	next := func(status int, req gateway.Request) (decision gateway.RequestDecision) {
		equal(t, "report", stream.Send(gateway.Report{Status: status}), nil)
		equal(t, "its answer", stream.Receive(new(wire.None)), nil)
		events := s.recorded(isRequest)
		equal(t, "recorded status", events[len(events)-1].Status, status)
		equal(t, "request", stream.Send(req), nil)
		equal(t, "its answer", stream.Receive(&decision), nil)
		return decision
	}

	plain := secure
	plain.TLS = false
	equal(t, "secrets without TLS", len(next(201, plain).Secrets), 0)
	s.secret.Store(secret + "2")
	equal(t, "rotated secret", strings.Join(next(202, secure).Secrets, ""), secret+"2")
	access.update(func(a *plan.Access) { a.Quarantined = true })
	if decision := next(203, secure); decision.Refusal == "" || decision.Secrets != nil {
		t.Errorf("in quarantine a request was granted %+v", decision)
	}
}

func TestRequestsThatShareStreamsKeepTheirOwnDecisions(t *testing.T) {
	origin := serveWeb(t, "https", 1, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%s %t", r.URL.Path, r.Header.Get("Authorization") != "")
	})
	o := withCredential(origin.as("a.test"))
	o.job += "\n" + allow(origin.as("b.test")).job
	s := start(t, o)
	const clients, requests = 8, 25
	var senders sync.WaitGroup
	for i := range clients {
		c := s.client(1)
		senders.Go(func() {
			for n := range requests {
				host := []string{"a.test", "b.test"}[n%2]
				path := fmt.Sprint("/", host, "/", i, "/", n)
				s.do(c, http.MethodGet, "https://"+origin.as(host)+path).want(http.StatusOK, fmt.Sprintf("%s %t", path, host == "a.test"))
			}
		})
	}
	senders.Wait()
	paths := map[string]bool{}
	for _, e := range s.recorded(isRequest) {
		paths[e.Path] = true
		if e.Status != http.StatusOK || !strings.HasPrefix(e.Path, "/"+e.Host) || (e.Credential != "") != (e.Host == "a.test") {
			t.Errorf("recorded %+v", e)
		}
	}
	equal(t, "recorded requests", len(paths), clients*requests)
}
