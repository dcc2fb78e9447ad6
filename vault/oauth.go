package vault

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// An oauthClient asks for tokens at the endpoint of RFC 6749.
type oauthClient struct {
	plan.OAuth
	outbound Outbound
}

// issue uses the client credentials grant.
func (c oauthClient) issue(ctx context.Context, clientSecret string) (accessToken, *revocation, error) {
	reply, err := c.request(ctx, clientSecret, "")
	if err != nil {
		return accessToken{}, nil, err
	}
	token, err := newAccessToken(reply.AccessToken, reply.Expiry)
	if err != nil || c.RevokeURL == "" {
		return token, nil, err
	}
	return token, &revocation{URL: c.RevokeURL, ClientID: c.ClientID, ClientSecret: clientSecret, SecretInBody: c.SecretInBody}, nil
}

// request makes exactly one request, since a refresh token may be good for no more. Even with
// an error, a reply that is not nil has the refresh token to use next.
func (c oauthClient) request(ctx context.Context, clientSecret, refreshToken string) (reply *oauth2.Token, err error) {
	// Unlike oauth2.Config, this sends scopes and parameters with a refresh token too.
	config := clientcredentials.Config{
		ClientID: c.ClientID, ClientSecret: clientSecret, TokenURL: c.TokenURL, Scopes: c.Scopes,
		AuthStyle: oauth2.AuthStyleInHeader, EndpointParams: url.Values{"grant_type": {c.Grant}},
	}
	if c.SecretInBody || clientSecret == "" { // a public client only names itself
		config.AuthStyle = oauth2.AuthStyleInParams
	}
	for name, value := range c.Params {
		config.EndpointParams.Set(name, value)
	}
	if refreshToken != "" {
		config.EndpointParams.Set("refresh_token", refreshToken)
	}
	err = c.outbound.callIssuer(ctx, func(ctx context.Context, client *http.Client) error {
		answer := &recorder{RoundTripper: client.Transport}
		client.Transport = answer
		reply, err = config.Token(context.WithValue(ctx, oauth2.HTTPClient, client))
		if err != nil {
			reply = &oauth2.Token{RefreshToken: cmp.Or(answer.refreshToken(), refreshToken)}
			return c.explain(err, clientSecret, refreshToken)
		}
		return nil
	})
	return reply, err
}

func (c oauthClient) explain(err error, clientSecret, refreshToken string) error {
	refusal, answered := errors.AsType[*oauth2.RetrieveError](err)
	if !answered {
		return issuerFailure(err)
	}
	basic := base64.StdEncoding.EncodeToString([]byte(url.QueryEscape(c.ClientID) + ":" + url.QueryEscape(clientSecret)))
	err = issuerRefusal(refusal.Response.StatusCode, strings.TrimSpace(refusal.ErrorCode+" "+refusal.ErrorDescription),
		clientSecret, refreshToken, url.QueryEscape(clientSecret), url.QueryEscape(refreshToken), basic)
	switch {
	case refusal.ErrorCode == "invalid_client" && !c.SecretInBody:
		return fmt.Errorf(`%w. Check client_id and the secret, or set client_auth = "body" if the issuer takes no Basic authentication`, err)
	case refusal.ErrorCode == "invalid_grant" && refreshToken != "":
		return fmt.Errorf("%w. Authorise the client again, and store its new refresh token", err)
	}
	return err
}

// A recorder keeps what is read of an answer. x/oauth2 drops one with any field that it cannot
// use, such as an expires_in with a fraction, and that may hold the only copy of a new refresh token.
type recorder struct {
	http.RoundTripper
	body bytes.Buffer
}

func (r *recorder) RoundTrip(req *http.Request) (*http.Response, error) {
	res, err := r.RoundTripper.RoundTrip(req)
	if err == nil && res.StatusCode == http.StatusOK {
		res.Body = struct {
			io.Reader
			io.Closer
		}{io.TeeReader(res.Body, &r.body), res.Body}
	}
	return res, err
}

func (r *recorder) refreshToken() string {
	var answer struct {
		RefreshToken string `json:"refresh_token"`
	}
	_ = json.Unmarshal(r.body.Bytes(), &answer) // then it has none
	return answer.RefreshToken
}
