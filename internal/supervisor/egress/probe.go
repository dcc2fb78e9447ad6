package egress

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// AddSecret makes a request to one of a credential's hosts carry a secret, as a task's request would.
// The credential can sign only for Bedrock, since no SDK has named a region and a service.
// It returns what a reply must not be shown with.
func AddSecret(r *http.Request, body []byte, c plan.Credential, to plan.Endpoint, secret string) (secrets []string, err error) {
	req := gateway.Request{Target: to, Method: r.Method, Path: r.URL.EscapedPath(), Query: r.URL.RawQuery}
	if region := plan.BedrockRegion(to.Host); region != "" {
		req.AWS = &gateway.AWSRequest{Region: region, Service: "bedrock", PayloadHash: fmt.Sprintf("%x", sha256.Sum256(body))}
	}
	decision, err := inject(r.Context(), c.InjectionAt(to, req.Path), secret, req)
	if err != nil {
		return nil, err
	}
	replaceBearer(decision.Header, c.Provider, req.Path)
	maps.Copy(r.Header, decision.Header)
	r.Host, r.URL.RawQuery = cmp.Or(decision.Host, r.Host), cmp.Or(decision.Query, r.URL.RawQuery)
	return append(decision.Secrets, secret), nil
}
