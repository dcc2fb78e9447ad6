package egress

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/paddock-sandbox/paddock/internal/gateway"
	"github.com/paddock-sandbox/paddock/internal/record"
	"github.com/paddock-sandbox/paddock/internal/wire"
	"github.com/paddock-sandbox/paddock/policy"
)

// serveRequest decides on one intercepted request. Once it is granted it is
// recorded, whatever the gateway does or fails to do next.
func (s *server) serveRequest(ctx context.Context, req gateway.Request, stream *wire.Stream) error {
	event, err := netEvent(req.Target)
	event.Method, event.Path = req.Method, req.Path

	var grant gateway.Grant
	if err == nil {
		err = s.judge(req)
	}
	if credential, ok := s.credentialFor(req); ok && err == nil {
		event.Credential = credential.Name
		grant, err = s.lend(ctx, credential)
	}
	if why, ok := errors.AsType[gateway.Refusal](err); ok {
		s.deny(ctx, event, why)
		return stream.Send(gateway.Grant{Refusal: why})
	}

	event.Type = record.TypeHTTP
	if err != nil {
		event.Status, event.Reason = http.StatusBadGateway, err.Error()
		s.record(event)
		return err
	}
	if stream.Send(grant) != nil || stream.Receive(&event.Status) != nil || event.Status < 100 || event.Status > 999 {
		event.Status, event.Reason = 0, "no reply was reported"
	}
	s.record(event)
	return stream.Send(wire.None{})
}

// judge returns a refusal unless the plan allows req, under each of its methods.
func (s *server) judge(req gateway.Request) error {
	for _, method := range methodsOf(req) {
		if err := refusal(s.Plan.Egress.Request(req.Target.Host, req.Target.Port, method, req.Path)); err != nil {
			return err
		}
	}
	return nil
}

func methodsOf(req gateway.Request) []string {
	return append([]string{req.Method}, req.Overrides...)
}

// credentialFor returns the credential that goes with req, if one does.
func (s *server) credentialFor(req gateway.Request) (policy.Credential, bool) {
	for _, method := range methodsOf(req) {
		// These ask for the request to be echoed. TRACK is IIS's name for TRACE.
		if strings.EqualFold(method, http.MethodTrace) || strings.EqualFold(method, "TRACK") {
			return policy.Credential{}, false
		}
	}
	credential, ok := s.Plan.CredentialFor(req.Target.Host, req.Target.Port)
	return credential, ok && req.TLS
}

// lend fetches a credential for one request, and counts it.
func (s *server) lend(ctx context.Context, c policy.Credential) (gateway.Grant, error) {
	if !s.countRequests(c, 1) {
		return gateway.Grant{}, refusef("the task has used all %d requests of credential %q; the operator can raise max_requests in that credential's block", c.MaxRequests, c.Name)
	}
	secret, err := s.Secret(ctx, c.Name)
	secret = strings.TrimSpace(secret) // files end in a newline
	if err == nil && (secret == "" || !httpguts.ValidHeaderFieldValue(secret)) {
		err = errors.New("its value is empty or has a control character, so it cannot go in a header")
	}
	if err != nil {
		s.countRequests(c, -1)
		return gateway.Grant{}, fmt.Errorf("credential %q is not available: %w", c.Name, err)
	}
	return gateway.Grant{Header: c.Header, Value: c.HeaderValue(secret), Secret: secret}, nil
}

// countRequests adds n to the uses of c, unless that would exceed its limit.
func (s *server) countRequests(c policy.Credential, n int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.MaxRequests > 0 && s.requests[c.Name]+n > c.MaxRequests {
		return false
	}
	s.requests[c.Name] += n
	return true
}
