package plan

import (
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// A ForgeKind says which API a git host has, if Paddock knows it.
type ForgeKind string

// The kinds of forge. github.com is the zero value, which plans leave out.
const (
	GitHub           ForgeKind = ""
	GitHubEnterprise ForgeKind = "github-enterprise"
	GitLab           ForgeKind = "gitlab"
	// PlainGit gets git's own requests and no others.
	PlainGit ForgeKind = "git"
)

// A Forge narrows a credential to some repositories and branches.
type Forge struct {
	Kind ForgeKind `json:"kind,omitempty"`
	// Repos are patterns for the paths of repositories, without .git. Nil is all that the secret can reach.
	Repos []string `json:"repos,omitempty"`
	// PushBranches are patterns for branches. Nil is any ref, and empty is none.
	PushBranches []string `json:"push_branches,omitzero"`
	GraphQL      bool     `json:"graphql,omitempty"`
	// AnyMutation lifts the check of [Credential.Mutation].
	AnyMutation bool `json:"any_mutation,omitempty"`
}

// IsGitHub reports whether the forge has GitHub's API. It is false for nil.
func (f *Forge) IsGitHub() bool {
	return f != nil && (f.Kind == GitHub || f.Kind == GitHubEnterprise)
}

// IsAPI reports whether a request is for the forge's API, and not for git. It is false for nil.
func (f *Forge) IsAPI(host Host, escapedPath string) bool {
	switch {
	case f == nil || f.Kind == PlainGit:
		return false
	case f.Kind == GitHub:
		return host == GitHubAPI
	}
	return strings.HasPrefix(escapedPath, "/api/")
}

// request judges an HTTP request to one of the credential's hosts.
func (f *Forge) request(credential string, to Endpoint, method, path string) Verdict {
	permits := f.permitsGit
	switch {
	case f.IsGitHub():
		permits = func(method, path string) (bool, error) { return f.permitsGitHub(to.Host, method, path) }
	case f.IsAPI(to.Host, path):
		permits = f.permitsGitLab
	}
	for _, form := range pathForms(path, f.IsAPI(to.Host, path)) {
		if ok, err := permits(method, form); !ok {
			return f.refuse(credential, describeRequest(to, method, path), path, err)
		}
	}
	return Verdict{Allow: true}
}

// refuse explains a request that is not permitted. PathErr is why its path could not be judged, or nil.
func (f *Forge) refuse(credential, request, path string, pathErr error) Verdict {
	v := Verdict{
		Code:   DenyCredentialScope,
		Reason: fmt.Sprintf("%s is outside credential %q, which is for git and the REST API of repositories", request, credential),
		Fix:    "the operator can change repos and push_branches in that credential's block",
	}
	switch {
	case f.IsGitHub() && strings.HasPrefix(path, f.graphQLPath()):
		v.Reason = fmt.Sprintf("%s is refused because credential %q cannot narrow GraphQL by repos, push_branches, paths or approvals", request, credential)
		v.Fix = "use the REST API, or have the operator set graphql = true in that credential's block"
		return v
	case pathErr != nil:
		return ambiguousPath("%s is outside credential %q: %v", request, credential, pathErr)
	case f.IsGitHub() && gitHubPathByID.MatchString(path), f.Kind == GitLab && f.Repos != nil && gitLabPathByID.MatchString(path):
		v.Reason = fmt.Sprintf("%s is outside credential %q, which judges names: an ID could stand for any", request, credential)
		v.Fix = "use /repos/OWNER/NAME or /orgs/NAME"
		if f.Kind == GitLab {
			v.Fix = "use /projects/GROUP%2FNAME"
		}
		return v
	case f.Kind == PlainGit:
		v.Reason = fmt.Sprintf("%s is outside credential %q, which is only for git's own requests to repositories", request, credential)
	}
	if patterns := f.httpRepos(); patterns != nil {
		v.Reason += " matching " + message.List(patterns)
	}
	if f.PushBranches != nil && f.Kind != PlainGit {
		writable := "pull requests, issues and releases"
		if f.Kind == GitLab {
			writable = "merge requests and issues"
		}
		v.Reason += ", where the API may change only " + writable + ", and may not merge"
	}
	return v
}

// httpRepos returns the patterns that hold over HTTP. An unknown API has deep paths that a caller can make
// end as a repository's do, such as that of a file named git-upload-pack. So there the depth is always bounded.
func (f *Forge) httpRepos() []string {
	if f.Repos == nil && f.Kind == PlainGit {
		return []string{"*", "*/*", "*/*/*"}
	}
	return f.Repos
}

var repositoryPath = lazy.Regexp(`^(?:~[\w.-]*/)?(?:\.*\w[\w.+-]*/)*\.*\w[\w.+-]*$`)

// IsRepository reports whether path is a repository's, in a form that no server or shell takes for another.
func IsRepository(path string) bool { return len(path) <= 1024 && repositoryPath.MatchString(path) }

// matchesRepository reports whether some pattern, or nil, permits a repository. No wildcard stands for a home directory.
func matchesRepository(patterns []string, repo string) bool {
	return IsRepository(repo) && (patterns == nil || slices.ContainsFunc(patterns, func(pattern string) bool {
		return strings.HasPrefix(pattern, "~") == strings.HasPrefix(repo, "~") && glob.Match(pattern, repo)
	}))
}

// gitRequest matches a method and a path of git's smart protocol, or of LFS. The one group that matches is the repository.
var gitRequest = lazy.Regexp(`^(?:GET /(.+?)(?:\.git)?/info/refs|POST /(.+?)(?:\.git)?/git-(?:upload|receive)-pack|` +
	`(?:GET|POST|PUT) /(.+?)\.git/(?:info/lfs|gitlab-lfs)/(?:objects|locks|verify)(?:/\w+)*)$`)

// permitsGit reports whether a request is one of git's own, to a permitted repository.
func (f *Forge) permitsGit(method, path string) (bool, error) {
	if err := CheckPath(path); err != nil {
		return false, err
	}
	match := gitRequest().FindStringSubmatch(method + " " + path)
	if match == nil {
		return false, nil
	}
	repo := strings.Join(match[1:], "")
	// GitLab may be served under a prefix, and its API is then not where IsAPI looks.
	return matchesRepository(f.httpRepos(), repo) && !strings.Contains("/"+repo+"/", gitLabAPI+"/"), nil
}

// LimitsPushes reports whether the credential has push_branches.
func (c Credential) LimitsPushes() bool { return c.Forge != nil && c.Forge.PushBranches != nil }

// ChecksPush reports whether a request is a git push that must pass [Credential.Push] and [Credential.PushOption].
func (c Credential) ChecksPush(escapedPath string) bool {
	path, _ := url.PathUnescape(escapedPath) // no rule permits a path that fails
	return c.LimitsPushes() && strings.HasSuffix(path, "/git-receive-pack")
}

// Push judges a change to one ref, for a credential that limits pushes.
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

// harmlessPushOptions move no branch. Others may: GitLab has some that merge, and a description can hold a quick action.
var harmlessPushOptions = []string{
	"ci.skip", "merge_request.create", "merge_request.draft", "merge_request.label", "merge_request.target", "merge_request.title",
}

// PushOption judges one option of a push, for a credential that limits pushes.
func (c Credential) PushOption(option string) Verdict {
	name, _, _ := strings.Cut(option, "=")
	if slices.Contains(harmlessPushOptions, name) {
		return Verdict{Allow: true}
	}
	return Verdict{
		Code:   DenyPushRef,
		Reason: fmt.Sprintf("credential %q has push_branches, and the push option %s could have the host move another branch", c.Name, message.Quote(name)),
		Fix:    "push with no options but " + message.List(harmlessPushOptions),
	}
}
