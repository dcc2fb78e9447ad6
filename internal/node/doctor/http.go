package doctor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/gateway/mask"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxReply is how much of a reply is read.
const maxReply = 1 << 20

// A reply has had the secret masked.
type reply struct {
	status int
	header http.Header
	body   []byte
}

func (r reply) String() string {
	return strings.TrimSpace(fmt.Sprint(r.status, " ", http.StatusText(r.status)))
}

// send makes one request with the prober's secret and certificate.
func (p prober) send(ctx context.Context, to plan.Endpoint, method, path string, body []byte) (reply, error) {
	req, err := http.NewRequestWithContext(ctx, method, "https://"+strings.TrimSuffix(to.String(), ":443")+path, bytes.NewReader(body))
	if err != nil {
		return reply{}, err
	}
	req.Header.Set("User-Agent", "paddock")
	if body != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	if p.Provider == "anthropic" {
		req.Header.Set("Anthropic-Version", "2023-06-01")
	}
	var secrets []string
	if p.secret != "" {
		secrets, err = egress.AddSecret(req, body, p.Credential, to, p.secret)
		if err != nil {
			return reply{}, err
		}
	}
	masks := mask.New(slices.DeleteFunc(secrets, func(s string) bool { return s == "" })...)
	config, err := p.tlsConfig(to)
	if err != nil {
		return reply{}, err
	}
	res, err := p.outbound.Client(config).Do(req)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		text := []byte(failure.Err.Error()) // without the URL, which may have the secret
		masks.Mask(text)
		return reply{}, errors.New(string(text))
	}
	if err != nil {
		return reply{}, err
	}
	defer res.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(res.Body, maxReply)) // what there is of it is judged
	masks.Mask(text)
	return reply{res.StatusCode, res.Header, text}, nil
}

// pathToProbe returns a path whose GET changes nothing, and if possible one that needs the secret.
func (p prober) pathToProbe(to plan.Endpoint) string {
	switch {
	case strings.HasPrefix(p.hint, "/"):
		return p.hint
	case p.Provider == "npm":
		return "/-/whoami"
	case p.Forge == nil:
		return "/"
	case p.Forge.Kind == plan.GitLab:
		return "/api/v4/personal_access_tokens/self"
	}
	if api, ok := (plan.Plan{Credentials: []plan.Credential{p.Credential}}).GitHubAPIAt(to); ok {
		if p.GitHubApp != nil {
			return api + "/installation/repositories"
		}
		return api + "/user"
	}
	if i := slices.IndexFunc(p.Forge.Repos, func(repo string) bool { return !strings.Contains(repo, "*") }); i >= 0 {
		return "/" + p.Forge.Repos[i] + ".git/info/refs?service=git-upload-pack"
	}
	return "/"
}

// probeHTTP takes an answer as proof only if the same request is refused with a wrong secret, or with no certificate.
func (p prober) probeHTTP(ctx context.Context, to plan.Endpoint) (string, error) {
	path := p.pathToProbe(to)
	request, fix := "GET "+path, fmt.Sprintf("name a path that needs it, with --probe %s=/PATH", p.Name)
	bare, _, _ := strings.Cut(path, "?")
	if _, marked := p.ApprovalFor([]string{http.MethodGet}, bare); marked {
		return "", uncheckedf("%s needs approval; %s", request, fix)
	}
	if p.InjectionAt(to, bare).AWS && plan.BedrockRegion(to.Host) == "" {
		return "", uncheckedf("only an AWS SDK knows which region and service to sign for at %s", to)
	}
	got, err := p.send(ctx, to, http.MethodGet, path, nil)
	switch {
	case err != nil:
		return "", err
	case got.status == http.StatusUnauthorized, got.status >= http.StatusInternalServerError, got.status >= http.StatusBadRequest && p.hint != "",
		got.status == http.StatusBadRequest && p.secret == "": // as nginx refuses a certificate
		return "", fmt.Errorf("%s was answered with %s", request, got)
	case got.status/100 != 2 && got.status != http.StatusNotFound && got.status != http.StatusMethodNotAllowed:
		return "", uncheckedf("%s answered %s with %s; %s", to, request, got, fix)
	}

	control, without := p, "a wrong one"
	if p.secret == "" {
		control.certificate, without = "", "no certificate"
	} else {
		control.secret = p.Placeholder() + strings.Repeat(":wrong", min(strings.Count(p.secret, ":"), 1))
	}
	refusal, err := control.send(ctx, to, http.MethodGet, path, nil)
	refused := slices.Contains([]int{http.StatusBadRequest, http.StatusUnauthorized, http.StatusForbidden}, refusal.status)
	if !refused && (p.secret != "" || !isAlert(err)) {
		return "", uncheckedf("%s does not refuse %s with %s either (%v); %s", to, request, without, cmp.Or[any](err, refusal), fix)
	}
	return fmt.Sprintf("accepted it for %s (%s), and refused %s", request, got, without), nil
}
