package egress

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
)

const agentBranches = `push_branches = ["agent/**"]`

// pushOf returns what git sends before its pack, to move one ref.
func pushOf(ref string, options ...string) string {
	packet := func(line string) string { return fmt.Sprintf("%04x%s", 4+len(line), line) }
	update := strings.Repeat(strings.Repeat("a", 40)+" ", 2) + ref
	if options == nil {
		return packet(update) + "0000"
	}
	var packets []string
	for _, option := range options {
		packets = append(packets, packet(option))
	}
	return packet(update+"\x00push-options") + "0000" + strings.Join(packets, "") + "0000"
}

// sayLogin replies with how a request carried the secret.
func sayLogin(w http.ResponseWriter, r *http.Request) {
	user, password, _ := r.BasicAuth()
	switch {
	case r.Header.Get("Private-Token") != "": // GitLab would prefer it
		http.Error(w, "bad token", http.StatusUnauthorized)
	case password == secret:
		fmt.Fprint(w, "basic as ", user)
	case r.Header.Get("Authorization") == "Bearer "+secret:
		fmt.Fprint(w, "bearer")
	}
}

func TestPushBranchesHoldOnAnyForge(t *testing.T) {
	for setting, user := range map[string]string{`basic = "me:{secret}"`: "me", `provider = "gitlab"`: "oauth2", `provider = "github-enterprise"`: "x-access-token"} {
		u := serveWeb(t, "https", 1, sayLogin)
		s := start(t, withCredential(u.as("a.test"), setting, agentBranches))
		url := "https://" + u.as("a.test") + "/acme/app.git/git-receive-pack"
		s.post(1, url, pushOf("refs/heads/agent/x", "merge_request.create")).want(http.StatusOK, "basic as "+user)
		s.post(1, url, pushOf("refs/heads/release")).want(http.StatusForbidden, "may not push")
		s.post(1, url, pushOf("refs/for/release")).want(http.StatusForbidden, "may not push")
		s.post(1, url, pushOf("refs/heads/agent/x", "merge_request.create", "merge_request.auto_merge")).want(http.StatusForbidden, "push option")
		s.wantDenial("a.test", "merge_request.auto_merge")
		equal(t, "requests", u.requests.Load(), 1)
	}
}

func TestGitLabQuickActionsCannotMerge(t *testing.T) {
	u := serveWeb(t, "https", 1, sayLogin)
	notes := "https://" + u.as("a.test") + "/api/v4/projects/acme%2Fteam%2Fapp/merge_requests/1/notes"
	headers := []string{"Content-Type", "application/json", "Private-Token", "paddock-placeholder-key"}
	start(t, withCredential(u.as("a.test"), `provider = "gitlab"`)).post(1, notes, `{"body": "/merge"}`, headers...).want(http.StatusOK, "bearer")

	s := start(t, withCredential(u.as("a.test"), `provider = "gitlab"`, agentBranches))
	s.post(1, notes, `{"body": "Please merge."}`, headers...).want(http.StatusOK, "bearer")
	s.post(1, notes, `{"body": "Done.\n/merge"}`, headers...).want(http.StatusForbidden, `"/merge" as a quick action`)
	s.get(notes+"?body=/merge", "X-HTTP-Method-Override", "POST").want(http.StatusForbidden, "quick action")
	s.post(1, notes, "--x", "Content-Type", "multipart/form-data; boundary=x").want(http.StatusForbidden, "cannot be checked")
	s.post(1, notes, `{"body": "`+strings.Repeat("a", 2<<20)+`"}`, headers...).want(http.StatusForbidden, "over 2MiB")
	equal(t, "requests", u.requests.Load(), 2)
}

func TestGitHubEnterpriseKeepsNames(t *testing.T) {
	u := serveWeb(t, "https", 1, func(w http.ResponseWriter, r *http.Request) {
		byID := "https://" + r.Host + "/api/v3/repositories/1"
		switch r.URL.Path {
		case "/api/v3/repos/acme/old/issues":
			http.Redirect(w, r, byID+"/issues", http.StatusMovedPermanently)
		case "/api/v3/repositories/1":
			fmt.Fprint(w, `{"full_name": "acme/app"}`)
		default:
			w.Header().Set("Link", "<"+byID+`/issues?page=2>; rel="next"`)
			sayLogin(w, r)
		}
	})
	s, api := start(t, withCredential(u.as("a.test"), `provider = "github-enterprise"`, `repos = ["acme/*"]`)), "https://"+u.as("a.test")+"/api/v3"
	link := s.get(api+"/repos/acme/old/issues").want(http.StatusOK, "bearer").Header.Get("Link")
	equal(t, "link", link, "<"+api+`/repos/acme/app/issues?page=2>; rel="next"`)
}

func TestPushBranchesThatAnEditAddsAreNotIgnored(t *testing.T) {
	u := serveWeb(t, "https", 1, sayLogin)
	s, url := startLive(t, withCredential(u.as("a.test"), `provider = "gitlab"`)), "https://"+u.as("a.test")
	s.access.update(underProfile(withCredential(u.as("a.test"), `provider = "gitlab"`, agentBranches).policy, "credentials = [\"key\"]\negress { private = [\"127.0.0.0/8\"] }"))
	s.get(url+"/api/v4/user").want(http.StatusOK, "bearer")
	for _, path := range []string{"/api/v4/projects/7/merge_requests/1/notes", "/a/b.git/git-receive-pack"} {
		s.post(1, url+path, "body=/merge").want(http.StatusForbidden, "has been given push_branches")
	}
}
