package vault

import (
	"bytes"
	"context"
	"crypto/rsa"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A gitHubApp asks for installation tokens.
type gitHubApp struct {
	plan.GitHubApp
	outbound Outbound
}

// A gitHubReply has what we read of an installation, a token and an error.
type gitHubReply struct {
	ID        int64     `json:"id"`
	Token     string    `json:"token"`
	ExpiresAt time.Time `json:"expires_at"`
	Message   string    `json:"message"`

	status int
}

func (a gitHubApp) issue(ctx context.Context, privateKey string) (accessToken, *revocation, error) {
	assertion, err := a.sign(privateKey)
	if err != nil {
		return accessToken{}, nil, err
	}
	installation, err := a.findInstallation(ctx, assertion)
	if err != nil {
		return accessToken{}, nil, err
	}
	narrowing, _ := json.Marshal(struct { // they are strings
		Repositories []string          `json:"repositories,omitempty"`
		Permissions  map[string]string `json:"permissions,omitempty"`
	}{a.Repos, a.Permissions})
	reply, err := a.call(ctx, http.MethodPost, fmt.Sprintf("/app/installations/%d/access_tokens", installation), assertion, narrowing)
	if reply.status == http.StatusUnprocessableEntity {
		err = fmt.Errorf("%w. The installation must have each of repos, and each of the permissions", err)
	}
	if err != nil {
		return accessToken{}, nil, err
	}
	token, err := newAccessToken(reply.Token, reply.ExpiresAt)
	return token, &revocation{URL: a.API + "/installation/token"}, err
}

// sign returns the JWT by which the app names itself. GitHub takes one that expires
// within ten minutes by its own clock, and advises dating it a minute back.
func (a gitHubApp) sign(privateKey string) (string, error) {
	parsed, _ := ssh.ParseRawPrivateKey([]byte(privateKey))
	key, ok := parsed.(*rsa.PrivateKey)
	if !ok {
		return "", errors.New("it is not an RSA private key in PEM: store the whole .pem file that GitHub made for the app")
	}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.RS256, Key: key}, new(jose.SignerOptions).WithType("JWT"))
	if err != nil {
		return "", fmt.Errorf("sign with the app's key: %w", err)
	}
	now := time.Now()
	return jwt.Signed(signer).Claims(jwt.Claims{
		Issuer: a.ID, IssuedAt: jwt.NewNumericDate(now.Add(-time.Minute)), Expiry: jwt.NewNumericDate(now.Add(5 * time.Minute)),
	}).Serialize()
}

// findInstallation goes by the owner, and not by a repository, which may have moved to another.
func (a gitHubApp) findInstallation(ctx context.Context, assertion string) (int64, error) {
	for _, kind := range []string{"/orgs/", "/users/"} {
		reply, err := a.call(ctx, http.MethodGet, kind+a.Owner+"/installation", assertion, nil)
		if reply.status != http.StatusNotFound {
			return reply.ID, err
		}
	}
	return 0, fmt.Errorf("GitHub knows no installation of app %s on %s: install it there", a.ID, a.Owner)
}

func (a gitHubApp) call(ctx context.Context, method, path, assertion string, body []byte) (reply gitHubReply, err error) {
	err = a.outbound.callIssuer(ctx, func(ctx context.Context, client *http.Client) error {
		req, err := newGitHubRequest(ctx, method, a.API+path, assertion, body)
		if err != nil {
			return err
		}
		res, err := client.Do(req)
		if err != nil {
			return issuerFailure(err)
		}
		defer res.Body.Close()
		// A token's reply describes each of its repositories, in some kilobytes.
		err = json.NewDecoder(io.LimitReader(res.Body, maxIssuerReply+int64(len(a.Repos))*16<<10)).Decode(&reply)
		reply.status = res.StatusCode
		switch {
		case res.StatusCode/100 != 2:
			return issuerRefusal(res.StatusCode, reply.Message, assertion)
		case err != nil:
			return issuerFailure(err)
		}
		return nil
	})
	return reply, err
}

func newGitHubRequest(ctx context.Context, method, url, bearer string, body []byte) (*http.Request, error) {
	req, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header = http.Header{
		"Authorization": {"Bearer " + bearer}, "Accept": {"application/vnd.github+json"}, "Content-Type": {"application/json"}, "User-Agent": {"paddock"},
	}
	return req, nil
}
