package egress

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"golang.org/x/net/http/httpguts"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// errUnsignable is the one error of inject that is the request's fault, and not the secret's.
var errUnsignable = errors.New("the request was not described for signing")

// inject says how a request must change to carry a secret.
func inject(ctx context.Context, how plan.Injection, secret string, req gateway.Request) (gateway.RequestDecision, error) {
	secret = strings.TrimSpace(secret) // files end in a newline
	if secret == "" || !httpguts.ValidHeaderFieldValue(secret) {
		return gateway.RequestDecision{}, errors.New("its value is empty or has a control character, so it cannot go in a header")
	}
	value := how.Fill(secret)
	switch {
	case how.AWS:
		return signForAWS(ctx, secret, req)
	case how.Query != "":
		return gateway.RequestDecision{Query: withParameter(req.Query, how.Query, value), Secrets: toMask(secret, how.Query+"="+value)}, nil
	case how.Basic:
		_, password, ok := strings.Cut(value, ":")
		if !ok {
			return gateway.RequestDecision{}, errors.New(`Basic authentication takes USER:PASSWORD: write basic = "USER:{secret}", or read both with fields`) //nolint:staticcheck // a name
		}
		encoded := base64.StdEncoding.EncodeToString([]byte(value))
		decision := gateway.RequestDecision{Header: http.Header{"Authorization": {"Basic " + encoded}}, Secrets: toMask(secret, value)}
		decision.Secrets = append(decision.Secrets, toMask(encoded, "Basic "+encoded)...)
		if strings.HasSuffix(secret, ":"+password) { // the secret has the user's name too
			decision.Secrets = append(decision.Secrets, toMask(password)...)
		}
		return decision, nil
	}
	name := http.CanonicalHeaderKey(how.Header)
	return gateway.RequestDecision{Header: http.Header{name: {value}}, Secrets: toMask(secret, headerEchoes(name, value)...)}, nil
}

// replaceBearer keeps a placeholder from reaching a provider that takes keys both in a header of
// its own and as bearer tokens.
func replaceBearer(injected http.Header, provider, path string) {
	switch key := injected.Get("X-Goog-Api-Key"); {
	case provider == "anthropic" && injected.Get("X-Api-Key") != "":
		injected["Authorization"] = nil
	case provider == "gitlab":
		injected["Private-Token"] = nil
	case provider == "gemini" && key != "" && strings.Contains(path, "/openai/"):
		injected.Set("Authorization", "Bearer "+key)
	}
}

// withParameter sets one parameter of a query, and leaves the others as they were written.
func withParameter(query, name, value string) string {
	pairs := slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		key, _, _ := strings.Cut(pair, "=")
		key, _ = url.QueryUnescape(key)
		return pair == "" || key == name
	})
	return strings.Join(append(pairs, name+"="+url.QueryEscape(value)), "&")
}

// signForAWS signs here, so that the gateway never has the secret key, and gets a
// signature that is good only for the request that was judged.
func signForAWS(ctx context.Context, secret string, req gateway.Request) (gateway.RequestDecision, error) {
	id, rest, _ := strings.Cut(secret, ":")
	key, token, _ := strings.Cut(rest, ":")
	if id == "" || key == "" {
		return gateway.RequestDecision{}, errors.New("an AWS key is written KEY_ID:SECRET_KEY, with :SESSION_TOKEN if it has one")
	}
	path, err := url.PathUnescape(req.Path)
	if err != nil || req.AWS == nil {
		return gateway.RequestDecision{}, errUnsignable
	}
	host := strings.TrimSuffix(req.Target.String(), ":443")
	r := &http.Request{
		Method: req.Method, Host: host, Header: http.Header{},
		URL: &url.URL{Scheme: "https", Host: host, Path: path, RawPath: req.Path, RawQuery: req.Query},
	}
	for name, values := range req.AWS.Header {
		r.Header[http.CanonicalHeaderKey(name)] = values
	}
	r.Header.Del(sessionToken)

	// S3 alone takes a path as it is sent; the others escape it once more.
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = strings.HasPrefix(req.AWS.Service, "s3") })
	credentials := aws.Credentials{AccessKeyID: id, SecretAccessKey: key, SessionToken: token}
	if err := signer.SignHTTP(ctx, credentials, r, req.AWS.PayloadHash, req.AWS.Service, req.AWS.Region, time.Now()); err != nil {
		return gateway.RequestDecision{}, fmt.Errorf("sign the request: %w", err)
	}
	decision := gateway.RequestDecision{Host: host, Query: r.URL.RawQuery, Header: http.Header{}, Secrets: []string{token}}
	for _, name := range []string{"Authorization", "X-Amz-Date", sessionToken} {
		decision.Header[name] = r.Header[name]
	}
	return decision, nil
}

const sessionToken = "X-Amz-Security-Token"
