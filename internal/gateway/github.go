package gateway

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

// GitHub's API sends clients to addresses that have a numeric ID in place of a name.
// Rules and approvals are written for names, so the gateway puts the names back. No ID
// is ever permitted or remembered, and the next request is judged like any other.

const (
	// lookupTimeout and maxRepository bound the look-up of a repository's name.
	lookupTimeout = 30 * time.Second
	maxRepository = 1 << 20
)

var (
	pageByID       = lazy.Regexp(`<(https://[^/>]+)(?:/api/v3)?/(?:repositories|organizations|user|teams)/\d+(?:/[^?>]*)?((?:\?[^>]*)?>\s*;\s*rel="(?:next|prev|first|last)")`)
	repositoryByID = lazy.Regexp(`^(https://[^/]+)((?:/api/v3)?/repositories/\d+)([/?].*)?$`)
	repositoryName = lazy.Regexp(`^[\w-]+/[\w.-]+$`)
)

// restoreGitHubNames rewrites the Link and Location headers of a reply from GitHub's API, which is under prefix.
func (x *exchange) restoreGitHubNames(res *http.Response, transport http.RoundTripper, prefix string) {
	origin := "https://" + strings.TrimSuffix(x.target.String(), ":443")
	path := res.Request.URL.EscapedPath()
	for i, value := range res.Header["Link"] {
		// Another page of a list differs from this one only in its query.
		res.Header["Link"][i] = pageByID().ReplaceAllStringFunc(value, func(link string) string {
			page := pageByID().FindStringSubmatch(link)
			if page[1] != origin {
				return link
			}
			return "<" + origin + path + page[2]
		})
	}

	// A redirect may lead to another repository, as for an issue that was transferred.
	// So the name is not taken from the request.
	target := repositoryByID().FindStringSubmatch(res.Header.Get("Location"))
	if target == nil || target[1] != origin || res.StatusCode/100 != 3 {
		return
	}
	name, err := x.lookUpRepository(res.Request, transport, target[2])
	if err != nil {
		return // The client is refused at the ID, and the record has the failed look-up.
	}
	named := prefix + "/repos/" + name
	if len(path) >= len(named) && strings.EqualFold(path[:len(named)], named) {
		named = path[:len(named)] // rules match the client's spelling
	}
	res.Header.Set("Location", origin+named+target[3])
}

// lookUpRepository asks GitHub for the OWNER/NAME of the repository at path, with the
// login of the request that was redirected there. The supervisor counts and records it.
func (x *exchange) lookUpRepository(redirected *http.Request, transport http.RoundTripper, path string) (string, error) {
	ctx, cancel := context.WithTimeout(redirected.Context(), lookupTimeout)
	defer cancel()
	_, granted, err := x.streams.ask(ctx, proto.Request{Target: x.target, Method: http.MethodGet, Path: path, TLS: true, RepoNameLookup: true})
	if err != nil {
		return "", err
	}
	lookup := &exchange{httpSession: x.httpSession, grant: granted, status: http.StatusBadGateway}
	defer lookup.finish()

	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+x.target.String()+path, nil)
	if err != nil {
		return "", err
	}
	req.Host = redirected.Host
	for _, name := range []string{"Authorization", "User-Agent"} {
		req.Header[name] = redirected.Header[name]
	}
	if req.UserAgent() == "" { // GitHub requires one
		req.Header.Set("User-Agent", "paddock")
	}
	res, err := transport.RoundTrip(req)
	if err != nil {
		return "", err
	}
	defer res.Body.Close()
	lookup.status = res.StatusCode
	var repository struct {
		FullName string `json:"full_name"`
	}
	err = json.NewDecoder(io.LimitReader(res.Body, maxRepository)).Decode(&repository)
	if err != nil || !repositoryName.MatchString(repository.FullName) {
		return "", fmt.Errorf("the reply to %s names no repository", path)
	}
	return repository.FullName, nil
}
