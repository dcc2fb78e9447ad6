package egress

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	secondSecret = "sk-or-Second-9876543210"
	routed       = `{"system": "\"model\": \"claude\"", "model": "claude", "max_tokens": 10}`
	noCredit     = `{"type":"error","error":{"type":"invalid_request_error","message":"Your credit balance is too low to access the Anthropic API."}}`
)

// A route is a sandbox whose credential for Anthropic falls back to one for OpenRouter.
type route struct {
	*testSandbox
	first, second *upstream
	access        *liveAccess
}

// A routeOptions has more HCL for the blocks of a route.
type routeOptions struct{ first, fallback, second, job string }

func failWith(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { http.Error(w, body, status) }
}

func startRoute(t *testing.T, version int, first http.HandlerFunc, o routeOptions) *route {
	r := new(route)
	r.first = serveWeb(t, "https", version, func(w http.ResponseWriter, req *http.Request) {
		if got := fmt.Sprint(req.Header); !strings.Contains(got, secret) || strings.Contains(got, secondSecret) {
			t.Errorf("the first got %s", got)
		}
		_, _ = io.Copy(io.Discard, req.Body)
		first(w, req)
	})
	r.second = serveWeb(t, "https", version, func(w http.ResponseWriter, req *http.Request) {
		if got := fmt.Sprint(req.Header); strings.Contains(got, secret) || strings.Contains(got, "placeholder") || req.Header.Get("Authorization") != "Bearer "+secondSecret {
			t.Errorf("the fallback got %s", got)
		}
		body := must(io.ReadAll(req.Body))
		if req.URL.Query().Has("hang") {
			w.(http.Flusher).Flush()
			<-req.Context().Done()
		}
		fmt.Fprintf(w, `{"to": %q, "key": %q, "size": %d, "got": %.100s, "usage": {"input_tokens": 100, "output_tokens": 20}}`, req.URL.Path, secondSecret, len(body), body)
	})
	r.testSandbox = start(t, options{
		job: `credentials = ["first"]` + "\n" + o.job,
		policy: fmt.Sprintf(`credential "first" {
			provider = "anthropic"
			from_env = "UNUSED"
			hosts = [%q]
			%s
			fallback {
				credential = "second"
				models = { claude = "anthropic/claude" }
				%s
			}
		}
		credential "second" {
			provider = "openrouter"
			from_env = "UNUSED"
			hosts = [%q]
			%s
		}`, r.first.as("a.test"), o.first, o.fallback, r.second.as("b.test"), o.second),
		configure: func(cfg *handlerConfig) {
			r.access = newLiveAccess(plan.Access{Plan: cfg.Plan})
			cfg.Access = r.access
			cfg.Secret = func(_ context.Context, name string) (string, error) {
				return map[string]string{"first": secret, "second": secondSecret}[name], nil
			}
		},
	})
	return r
}

func (r *route) request(query, body string) *http.Request {
	req := must(http.NewRequest(http.MethodPost, "https://"+r.first.as("a.test")+"/v1/messages"+query, strings.NewReader(body)))
	req.Header.Set("X-Api-Key", "paddock-placeholder-first")
	req.Header.Set("Content-Type", "application/json")
	return req
}

func (r *route) ask(version int) reply {
	r.t.Helper()
	return r.send(r.client(version), r.request("", routed))
}

func TestFallbackAnswersForAnOutage(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		for name, c := range map[string]struct {
			first  http.HandlerFunc
			status int
			reason string
			// charged says that the first may have done the work.
			charged bool
		}{
			"no credit":  {failWith(400, noCredit), 400, "out of credit", false},
			"overloaded": {failWith(529, strings.Repeat("x", 1<<20)), 529, "down", false},
			"not there":  {nil, 502, "down", false},
			"hangs up":   {func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, 502, "down", true},
			"silent":     {func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, 502, "down", true},
		} {
			t.Run(name, func(t *testing.T) {
				var o routeOptions
				if name == "silent" {
					o.fallback = `after = "2s"`
				}
				r := startRoute(t, version, c.first, o)
				if c.first == nil {
					_ = r.first.Close()
				}
				got := r.ask(version).want(200, `"to": "/api/v1/messages", "key": "****`, `{"system": "\"model\": \"claude\"", "model": "anthropic/claude",`)
				equal(t, "header", got.Header.Get("Paddock-Fallback"), "second")
				equal(t, "requests to the fallback", r.second.requests.Load(), 1)
				await(t, "the events", func() bool { return len(r.recorded(isRequest)) == 2 })
				first, second := r.recorded(isRequest)[0], r.recorded(isRequest)[1]
				if first.Credential != "first" || first.Status != c.status || !strings.Contains(first.Reason, c.reason) || first.ModelUse.Tokens() > 0 != c.charged ||
					second.Credential != "second" || second.FallbackFor != "first" || second.Host != "b.test" || second.ModelUse.Tokens() != 120 {
					t.Errorf("recorded %+v\nand %+v", first, second)
				}
			})
		}
	})
}

func TestFallbackGetsALargeCompressedBodyWhole(t *testing.T) {
	r := startRoute(t, 1, failWith(503, ""), routeOptions{})
	body := `{"system": "` + strings.Repeat("A", 5<<20) + `", "model": "claude"}`
	for _, coding := range []string{"identity", "zstd"} {
		req := r.request("", compress(coding, body))
		req.ContentLength = -1
		req.Header.Set("Content-Encoding", coding)
		r.send(r.client(1), req).want(200, fmt.Sprint(`"size": `, len(body)+len("anthropic/")))
	}
}

func TestWhatDoesNotFallBack(t *testing.T) {
	for status, body := range map[int]string{
		200: `{"usage": {"output_tokens": 1}}`, 401: `{}`, 429: `{"error": {"type": "rate_limit_error"}}`,
		400: `{"error": {"message": "model: Your credit balance is too low"}}` + strings.Repeat(" ", 1<<20) + "end",
	} {
		r := startRoute(t, 1, failWith(status, body), routeOptions{})
		r.ask(1).want(status, body)
		equal(t, "connections to the fallback", r.second.conns.Load(), 0)
	}

	r := startRoute(t, 1, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "data: half\n\n")
		w.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	}, routeOptions{})
	res := must(r.client(1).Do(r.request("", routed)))
	defer res.Body.Close()
	const sent = "data: half\n\n"
	if got, err := io.ReadAll(res.Body); err == nil || string(got) != sent[:min(len(got), len(sent))] || r.second.conns.Load() != 0 {
		t.Errorf("a broken stream gave %q, %v", got, err)
	}

	r = startRoute(t, 1, failWith(503, "down"), routeOptions{})
	r.send(r.client(1), r.request("", `{"previous_response_id": "resp_1"}`)).want(503)
	r.do(r.client(1), http.MethodPost, "https://"+r.second.as("b.test")+"/api/v1/messages").want(403, "not in the allow list")
	equal(t, "connections to the fallback", r.second.conns.Load(), 0)
}

func TestLimitsHoldForTheFallback(t *testing.T) {
	const approver = `approvers = { alice = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDtqJ7zOtqQtYqOo0CpvDXNlMhV3HeJDpjrASKGLWdop" }`
	for name, c := range map[string]struct {
		routeOptions
		answers int32
		code    plan.DenialCode
	}{
		"its tokens":   {routeOptions{second: "max_tokens = 200"}, 2, plan.DenyTokenBudget},
		"its requests": {routeOptions{second: "max_requests = 1"}, 1, plan.DenyRequestBudget},
		"its paths":    {routeOptions{second: `paths = ["/api/v1/embeddings"]`}, 0, plan.DenyCredentialScope},
		"its approval": {routeOptions{second: "approval {\ntimeout = \"1s\"\n" + approver + "\n}"}, 0, plan.DenyNotApproved},
		"a deny list":  {routeOptions{job: `egress { deny = ["b.test"] }`}, 0, plan.DenyListed},
	} {
		t.Run(name, func(t *testing.T) {
			r := startRoute(t, 1, failWith(400, noCredit), c.routeOptions)
			for range c.answers {
				r.ask(1).want(200)
			}
			got := r.ask(1).want(400, "credit balance")
			denials := r.recorded(isDenial)
			if len(denials) == 0 || denials[0].Code != c.code || denials[0].FallbackFor != "first" || !strings.HasPrefix(got.Header.Get("Paddock-Fallback"), "not used: ") {
				t.Errorf("recorded %+v, and sent %v", denials, got.Header)
			}
			equal(t, "requests to the fallback", r.second.requests.Load(), c.answers)
		})
	}

	r := startRoute(t, 1, failWith(400, noCredit), routeOptions{first: "max_tokens = 200"})
	r.ask(1).want(200)
	r.ask(1).want(200)
	r.ask(1).want(403, `has used 240 tokens, and credential \"first\" permits 200`)
}

func TestRevokingEitherCredentialStopsTheFallback(t *testing.T) {
	for name, status := range map[string]int{"first": 403, "second": 400} {
		r := startRoute(t, 1, failWith(400, noCredit), routeOptions{})
		res := must(r.client(1).Do(r.request("?hang", routed)))
		r.access.update(func(a *plan.Access) { a.RevokedCredentials = []string{name} })
		if _, err := io.ReadAll(res.Body); err == nil || strings.Contains(err.Error(), "Timeout") {
			t.Errorf("without %s, the fallback's stream ended with %v", name, err)
		}
		_ = res.Body.Close()
		r.ask(1).want(status)
		equal(t, "requests to the fallback", r.second.requests.Load(), 1)
		if len(r.recorded(func(e record.Event) bool { return e.Code == plan.DenyRevoked })) == 0 {
			t.Errorf("recorded %+v", r.recorded(anyEvent))
		}
	}
}

func TestFallbackToAnotherKeyOfOneHost(t *testing.T) {
	host := serveWeb(t, "https", 2, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+secondSecret || r.Header.Get("Openai-Organization") != "" {
			http.Error(w, `{"error": {"type": "insufficient_quota"}}`, http.StatusTooManyRequests)
			return
		}
		fmt.Fprintf(w, "%s", must(io.ReadAll(r.Body)))
	}).as("a.test")
	o := withCredential(host, `provider = "openai"`, `fallback { credential = "spare" }`)
	o.policy += "\n" + strings.Replace(withCredential(host, `provider = "openai"`).policy, `"key"`, `"spare"`, 1)
	o.configure = func(cfg *handlerConfig) {
		cfg.Secret = func(_ context.Context, name string) (string, error) {
			return map[string]string{"key": secret, "spare": secondSecret}[name], nil
		}
	}
	s := start(t, o)
	req := must(http.NewRequest(http.MethodPost, "https://"+host+"/v1/chat/completions", strings.NewReader(`{"stream": true}`)))
	req.Header.Set("OpenAI-Organization", "first")
	s.send(s.client(2), req).want(200, `{"stream": true,"stream_options":{"include_usage":true}}`)
}

func TestFallbackIsSignedForItsOwnRegion(t *testing.T) {
	first := serveWeb(t, "https", 1, failWith(503, "")).as("a.test")
	second := serveWeb(t, "https", 1, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.URL.EscapedPath(), " ", r.Header.Get("Authorization"))
	}).as("bedrock-runtime.eu-west-1.test")
	o := withCredential(first, `provider = "bedrock-api-key"`, "fallback {\ncredential = \"spare\"\nmodels = { \"us.nova\" = \"eu.nova\" }\n}")
	o.policy += "\n" + strings.Replace(withCredential(second, `provider = "bedrock"`).policy, `"key"`, `"spare"`, 1)
	s := start(t, o)
	s.secret.Store("AKID:" + secret)
	req := must(http.NewRequest(http.MethodPost, "https://"+first+"/model/us.nova/converse", strings.NewReader(`{}`)))
	s.send(s.client(1), req).want(200, "/model/eu.nova/converse AWS4-HMAC-SHA256 Credential=AKID/", "/eu-west-1/bedrock/aws4_request")
}
