package plan

import (
	"cmp"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// GitHubGit is the host of GitHub's repositories.
const GitHubGit = "github.com"

// GitHubAPI is the host of GitHub's REST API.
const GitHubAPI = "api.github.com"

// A Forge narrows a token to some repositories and branches.
type Forge struct {
	// Repos are patterns for OWNER/NAME. Nil is all that the token can reach.
	Repos []string `json:"repos,omitempty"`
	// PushBranches are patterns for branches. Nil is any ref, and empty is none.
	PushBranches []string `json:"push_branches,omitzero"`
	GraphQL      bool     `json:"graphql,omitempty"`
	// AnyMutation lifts the check of [Credential.Mutation].
	AnyMutation bool `json:"any_mutation,omitempty"`
}

// nonBranchPaths are the parts of a repository's API that take POST and PATCH and
// move no branch. Contents, refs and merges would get around PushBranches.
var nonBranchPaths = []string{
	"/pulls", "/pulls/*", "/pulls/*/comments/**", "/pulls/*/reviews/**", "/pulls/*/requested_reviewers",
	"/pulls/comments/*", "/issues/**", "/releases",
}

func (g Forge) rules() []Rule {
	git, api := DestinationOf(GitHubGit).WithDefaultHTTPSPort(), DestinationOf(GitHubAPI).WithDefaultHTTPSPort()
	reads := Rule{Host: api, Methods: []string{"GET", "HEAD"}, Paths: []string{"/user", "/rate_limit"}}
	writes := Rule{Host: api}
	transfers := Rule{Host: git, Methods: []string{"GET", "POST"}}

	repos := g.Repos
	if repos == nil {
		repos = []string{"*/*"}
		reads.Paths = append(reads.Paths, "/user/**", "/users/**", "/orgs/**", "/search/**")
	}
	for _, repo := range repos {
		for _, service := range []string{"/info/refs", "/git-upload-pack", "/git-receive-pack"} {
			transfers.Paths = append(transfers.Paths, "/"+repo+service, "/"+repo+".git"+service)
		}
		transfers.Paths = append(transfers.Paths, "/"+repo+".git/info/lfs/**")
		reads.Paths = append(reads.Paths, "/repos/"+repo+"/**")
		if g.PushBranches == nil {
			writes.Paths = append(writes.Paths, "/repos/"+repo+"/**")
			continue
		}
		writes.Methods = []string{"POST", "PATCH"}
		for _, part := range nonBranchPaths {
			writes.Paths = append(writes.Paths, "/repos/"+repo+part)
		}
	}
	if g.GraphQL {
		return []Rule{transfers, reads, writes, {Host: api, Paths: []string{"/graphql"}}}
	}
	return []Rule{transfers, reads, writes}
}

var (
	escapedDelimiter = regexp.MustCompile(`%(?:23|3[fF])`)
	escapedEscape    = regexp.MustCompile(`%25([0-9a-fA-F]{2})`)
)

// pathForms returns the paths that are judged in place of a request's. All must be permitted.
//
// That is the path itself, except on GitHub's API. It takes the names of branches, labels
// and files in its paths, and those can have #, ? and %XX, which CheckPath refuses. There
// the forms are the path with these as ordinary characters, and what a server would see
// that decoded it twice or ended it at the # or ?.
func pathForms(host Host, path string) []string {
	if host != GitHubAPI || len(path) > MaxPathLength {
		return []string{path}
	}
	const ordinary = "\uFFFD" // stands for a character that only a wildcard matches
	var forms []string
	for _, decoded := range []string{escapedEscape.ReplaceAllString(path, ordinary+"${1}"), escapedEscape.ReplaceAllString(path, "%${1}")} {
		forms = append(forms, escapedDelimiter.ReplaceAllString(decoded, ordinary), escapedDelimiter.Split(decoded, 2)[0])
	}
	return slices.Compact(forms)
}

// permitsOn is like permits, for each form that the path has on a host.
func permitsOn(host Host, rules []Rule, method, path string) (bool, error) {
	for _, form := range pathForms(host, cmp.Or(path, "/")) {
		if ok, err := permits(rules, method, form); !ok {
			return false, err
		}
	}
	return true, nil
}

var pathByID = regexp.MustCompile(`^/(?:repositories|organizations)/\d`)

// refuse explains a request that no rule permits. PathErr is why its path could not be judged, or nil.
func (g Forge) refuse(credential, request, path string, pathErr error) Verdict {
	v := Verdict{
		Code:   DenyCredentialScope,
		Reason: fmt.Sprintf("%s is outside credential %q, which is for git and the REST API of repositories", request, credential),
		Fix:    "the operator can change repos and push_branches in that credential's block",
	}
	if strings.HasPrefix(path, "/graphql") {
		v.Reason = fmt.Sprintf("%s is refused because credential %q cannot narrow GraphQL by repos, push_branches, paths or approvals", request, credential)
		v.Fix = "use the REST API, or have the operator set graphql = true in that credential's block"
		return v
	}
	if pathErr != nil {
		return ambiguousPath("%s is outside credential %q: %v", request, credential, pathErr)
	}
	if pathByID.MatchString(path) {
		v.Reason = fmt.Sprintf("%s is outside credential %q, which judges names: an ID could stand for any", request, credential)
		v.Fix = "use /repos/OWNER/NAME or /orgs/NAME"
		return v
	}
	if g.Repos != nil {
		v.Reason += " matching " + message.List(g.Repos)
	}
	if g.PushBranches != nil {
		v.Reason += ", where the API may change only pull requests, issues and releases, and may not merge"
	}
	return v
}

// ChecksPush reports whether a request is a git push whose refs must pass [Credential.Push].
func (c Credential) ChecksPush(escapedPath string) bool {
	path, _ := url.PathUnescape(escapedPath) // no rule permits a path that fails
	return c.Forge != nil && c.Forge.PushBranches != nil && strings.HasSuffix(path, "/git-receive-pack")
}

// Push judges a change to one ref, in a request for which ChecksPush holds.
func (c Credential) Push(ref string) Verdict {
	branch, ok := strings.CutPrefix(ref, "refs/heads/")
	if ok && !strings.Contains(branch, "..") && slices.ContainsFunc(c.Forge.PushBranches, func(p string) bool { return glob.Match(p, branch) }) {
		return Verdict{Allow: true}
	}
	return Verdict{
		Code:   DenyPushRef,
		Reason: fmt.Sprintf("credential %q may not push to %s: its push_branches are %s", c.Name, message.Quote(ref), message.List(c.Forge.PushBranches)),
		Fix:    "push to such a branch, or have the operator add this one",
	}
}
