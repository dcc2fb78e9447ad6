package egress

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
)

const githubAPI = "https://api.github.com"

// gitHub answers as GitHub's API does. Repository 1 is acme/app, once acme/old, and 2 is
// rival/payroll, to which acme/sold and issue 7 of acme/app have moved.
func gitHub(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Authorization") != "Bearer "+secret || r.UserAgent() == "" {
		http.Error(w, "who are you?", http.StatusUnauthorized)
		return
	}
	path := r.URL.EscapedPath()
	moved := strings.NewReplacer(
		"/repos/acme/old", "/repositories/1", "/repos/acme/sold", "/repositories/2",
		"/repos/acme/app/issues/7", "/repositories/2/issues/1", "/repos/acme/lost", "/repositories/3",
	).Replace(r.URL.RequestURI())
	switch {
	case moved != r.URL.RequestURI() && r.Method == http.MethodGet:
		http.Redirect(w, r, githubAPI+moved, http.StatusMovedPermanently)
	case moved != r.URL.RequestURI():
		http.Redirect(w, r, githubAPI+moved, http.StatusTemporaryRedirect)
	case path == "/repositories/1":
		fmt.Fprint(w, `{"full_name": "acme/app"}`)
	case path == "/repositories/2":
		fmt.Fprint(w, `{"full_name": "rival/payroll"}`)
	case path == "/repositories/3":
		http.NotFound(w, r)
	default:
		byID := strings.NewReplacer(
			"/repos/acme/app", "/repositories/1", "/orgs/acme/teams/core", "/organizations/5/team/6",
			"/orgs/acme", "/organizations/5", "/users/alice", "/user/9",
		).Replace(path)
		if r.FormValue("page") == "" {
			w.Header().Set("Link", fmt.Sprintf(`<%[1]s?labels=a,b&page=2>; rel="next", <%[1]s?page=9>; rel="last", <https://docs.test/1>; rel="deprecation"`, githubAPI+byID))
		}
		fmt.Fprint(w, r.Method, " ", r.URL.RequestURI())
	}
}

func startWithGitHub(t *testing.T, version int, settings string) *testSandbox {
	proxy, asked := serveProxy(t, serveWeb(t, "https", version, gitHub), "")
	go func() {
		for {
			select {
			case <-asked:
			case <-t.Context().Done():
				return
			}
		}
	}()
	return start(t, via(proxy, options{job: `credentials = ["key"]`, policy: fmt.Sprintf(`credential "key" {
		provider = "github"
		from_env = "UNUSED"
		%s
	}`, settings)}))
}

func TestGitHubPagesKeepTheirNames(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		for settings, paths := range map[string][]string{
			`repos = ["acme/app"]`: {"/repos/acme/app/issues", "/repos/acme/app/commits/fix%2F%2312$1/statuses"},
			"":                     {"/repos/acme/app/issues", "/orgs/acme/repos", "/orgs/acme/teams/core/members", "/users/alice/repos", "/search/code"},
		} {
			s := startWithGitHub(t, version, settings)
			client := s.client(version)
			for _, path := range paths {
				links := s.do(client, http.MethodGet, githubAPI+path).want(http.StatusOK).Header.Get("Link")
				equal(t, "links", links, fmt.Sprintf(`<%[1]s?labels=a,b&page=2>; rel="next", <%[1]s?page=9>; rel="last", <https://docs.test/1>; rel="deprecation"`, githubAPI+path))
				next := regexp.MustCompile(`<([^>]*)>; rel="next"`).FindStringSubmatch(links)[1]
				s.do(client, http.MethodGet, next).want(http.StatusOK, "GET "+path+"?labels=a,b&page=2")
			}
			for _, path := range []string{"/repositories/1", "/repositories/2/issues?page=2", "/organizations/5/repos"} {
				s.do(client, http.MethodGet, githubAPI+path).want(http.StatusForbidden, "an ID could stand for any")
			}
		}
	})
}

func TestGitHubRedirectsAreJudgedByTheNewName(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		s := startWithGitHub(t, version, `repos = ["acme/*"]`)
		client := s.client(version)
		s.do(client, http.MethodGet, githubAPI+"/repos/acme/old/labels/c%23?page=2").want(http.StatusOK, "GET /repos/acme/app/labels/c%23?page=2")
		var recorded []string
		for _, e := range s.recorded(isRequest) {
			recorded = append(recorded, fmt.Sprint(e.Path, " ", e.Status, " ", e.Credential))
		}
		equal(t, "record", strings.Join(recorded, ", "), "/repos/acme/old/labels/c%23 301 key, /repositories/1 200 key, /repos/acme/app/labels/c%23 200 key")
		s.do(client, http.MethodPost, githubAPI+"/repos/acme/old/issues").want(http.StatusOK, "POST /repos/acme/app/issues")

		for _, path := range []string{"/repos/acme/sold/issues", "/repos/acme/app/issues/7"} {
			s.do(client, http.MethodGet, githubAPI+path).want(http.StatusForbidden, "/repos/rival/payroll/issues", "matching acme/*")
		}
		for _, path := range []string{"/repositories/2", "/repos/acme/lost"} {
			s.do(client, http.MethodGet, githubAPI+path).want(http.StatusForbidden, "an ID could stand for any")
		}
	})
}

func TestGitHubLookupsCountAgainstTheBudget(t *testing.T) {
	startWithGitHub(t, 1, "max_requests = 3").get(githubAPI + "/repos/acme/old").want(http.StatusOK)
	startWithGitHub(t, 1, "max_requests = 2").get(githubAPI+"/repos/acme/old").want(http.StatusForbidden, "all 2 requests")
}

func TestGitHubGraphQL(t *testing.T) {
	const (
		read    = `{"query": "query($n: String = \"mutation { deleteRef }\") { viewer { login } }", "variables": {"query": 1}}`
		pull    = `{"query": "mutation { createPullRequest(input: {}) { clientMutationId } }"}`
		merge   = `{"query": "mutation { mergePullRequest(input: {}) { clientMutationId } }"}`
		archive = `{"query": "mutation { archiveRepository(input: {}) { clientMutationId } }"}`
	)
	for _, c := range []struct{ settings, path, body, refusal string }{
		{body: read},
		{body: pull},
		{body: merge},
		{body: archive, refusal: `"archiveRepository" is outside`},
		{path: "/%67raphql", body: archive, refusal: "archiveRepository"},
		{path: "/graphql/", body: archive, refusal: "GraphQL"},
		{path: "/graphql?query=x", body: read, refusal: "query string"},
		{body: `{"query": "mutation { createIssue: archiveRepository { a } }"}`, refusal: "archiveRepository"},
		{body: `{"query": "query A { a } mutation B { createIssue { a } archiveRepository { a } }"}`, refusal: "archiveRepository"},
		{body: `{"query": "mutation { ...F } fragment F on Mutation { archiveRepository { a } }"}`, refusal: "fragment"},
		{body: `{"query": "{ a }", "\u0071uery": "mutation { archiveRepository { a } }"}`, refusal: "exactly one query"},
		{body: "[" + archive + "]", refusal: "not a JSON object"},
		{body: "", refusal: "not a JSON object"},
		{body: `{"query": "` + strings.Repeat("{a", 100_000) + `"}`, refusal: "does not parse"},
		{settings: "graphql = true", body: archive, refusal: "archiveRepository"},
		{settings: "graphql = true\npaths = [\"/graphql\"]", body: archive},
		{settings: "graphql = true\npush_branches = []", body: pull},
		{settings: "graphql = true\npush_branches = []", body: merge, refusal: "has push_branches"},
		{settings: "graphql = true\npush_branches = []\npaths = [\"/**\"]", body: merge, refusal: "has push_branches"},
	} {
		s := startWithGitHub(t, 1, c.settings)
		got := s.send(s.client(1), must(http.NewRequest(http.MethodPost, githubAPI+cmp.Or(c.path, "/graphql"), strings.NewReader(c.body))))
		if c.refusal == "" {
			got.want(http.StatusOK, "POST /graphql")
		} else {
			got.want(http.StatusForbidden, c.refusal)
		}
	}
}
