package plan

import (
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

const (
	gitLabAPI = "/api/v4"
	// GitLabProjects begins the path of each project's API. The next segment is the project's ID, or its path with %2F for each slash.
	GitLabProjects = gitLabAPI + "/projects/"
)

var gitLabPathByID = lazy.Regexp(`^/api/v4/projects/\d+(?:$|/|%2[fF])`)

// gitLabNonBranchRequests are those of a project's API that move no branch, unless they hold a quick action.
var gitLabNonBranchRequests = []Rule{
	{Methods: []string{"GET", "HEAD"}},
	{Methods: []string{"POST", "PUT"}, Paths: []string{
		"/merge_requests", "/merge_requests/*", "/merge_requests/*/notes/**", "/merge_requests/*/discussions/**",
		"/issues", "/issues/*", "/issues/*/notes/**", "/issues/*/discussions/**",
	}},
}

// cutProject splits a path of a project's API into the project, unescaped, and the rest.
func cutProject(path string) (project, rest string, ok bool) {
	after, ok := strings.CutPrefix(path, GitLabProjects)
	segment, _, _ := strings.Cut(after, "/")
	project, err := url.PathUnescape(segment)
	return project, after[len(segment):], ok && err == nil && project != ""
}

// permitsGitLab judges a request to GitLab's API.
func (f *Forge) permitsGitLab(method, path string) (bool, error) {
	if err := CheckPath(path); err != nil {
		return false, err
	}
	project, rest, ok := cutProject(path)
	if !ok {
		reads := Rule{Methods: []string{"GET", "HEAD"}, Paths: []string{gitLabAPI + "/user", gitLabAPI + "/version"}}
		if f.Repos == nil {
			reads.Paths = []string{gitLabAPI + "/**"}
		}
		return permits([]Rule{reads}, method, path)
	}
	// A proxy that decodes %2F would turn a path that starts with a number into an ID, and more of a route.
	first, _, nested := strings.Cut(project, "/")
	isID := strings.Trim(first, "0123456789") == ""
	if !matchesRepository(f.Repos, project) || isID && (nested || f.Repos != nil) {
		return false, nil
	}
	if f.PushBranches == nil {
		return true, nil
	}
	return permits(gitLabNonBranchRequests, method, rest)
}

// withPlainProject returns a path of a GitLab project's API with one plain segment for the project, so that a
// single * matches it however deep its groups are. It returns any other path as it is.
func (f *Forge) withPlainProject(path string) string {
	if _, rest, ok := cutProject(path); ok && f != nil && f.Kind == GitLab {
		return GitLabProjects + ordinaryCharacter + rest
	}
	return path
}

// ChecksQuickActions reports whether a request's text must be free of GitLab's quick actions, such as /merge.
func (c Credential) ChecksQuickActions(host Host, methods []string, escapedPath string) bool {
	writes := slices.ContainsFunc(methods, func(m string) bool { return m != http.MethodGet && m != http.MethodHead })
	return writes && c.LimitsPushes() && c.Forge.Kind == GitLab && c.Forge.IsAPI(host, escapedPath)
}
