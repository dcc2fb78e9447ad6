package plan

import (
	"cmp"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

const (
	// GitHubGit is the host of GitHub's repositories.
	GitHubGit = "github.com"
	// GitHubAPI is the host of GitHub's REST API.
	GitHubAPI = "api.github.com"
	// EnterpriseAPI is the path under which GitHub Enterprise Server has that API, on the host of its repositories.
	EnterpriseAPI = "/api/v3"
	// EnterpriseGraphQL is the path of its GraphQL API.
	EnterpriseGraphQL = "/api/graphql"
)

var gitHubPathByID = lazy.Regexp(`^(?:/api/v3)?/(?:repositories|organizations)/\d`)

// GitHubAPIAt returns the path under which an endpoint serves GitHub's REST API, if it is known to.
func (p Plan) GitHubAPIAt(to Endpoint) (prefix string, ok bool) {
	if c, _ := p.CredentialFor(to.Host, to.Port); c.Forge != nil && c.Forge.Kind == GitHubEnterprise {
		return EnterpriseAPI, true
	}
	return "", to.Host == GitHubAPI
}

func (f *Forge) graphQLPath() string {
	if f.Kind == GitHubEnterprise {
		return EnterpriseGraphQL
	}
	return "/graphql"
}

// nonBranchPaths are the parts of a repository's API that take POST and PATCH and
// move no branch. Contents, refs and merges would get around PushBranches.
var nonBranchPaths = []string{
	"/pulls", "/pulls/*", "/pulls/*/comments/**", "/pulls/*/reviews/**", "/pulls/*/requested_reviewers",
	"/pulls/comments/*", "/issues/**", "/releases",
}

// permitsGitHub judges a request to GitHub or to GitHub Enterprise Server.
func (f *Forge) permitsGitHub(host Host, method, path string) (bool, error) {
	repos, api := f.Repos, ""
	if f.Kind == GitHubEnterprise {
		api = EnterpriseAPI
	}
	reads := Rule{Methods: []string{"GET", "HEAD"}, Paths: []string{api + "/user", api + "/rate_limit"}}
	transfers := Rule{Methods: []string{"GET", "POST"}}
	var writes Rule
	if repos == nil {
		repos = []string{"*/*"}
		reads.Paths = append(reads.Paths, api+"/user/**", api+"/users/**", api+"/orgs/**", api+"/search/**")
	}
	if api != "" { // by which gh learns what the server can do
		reads.Paths = append(reads.Paths, api+"/meta")
	}
	for _, repo := range repos {
		for _, service := range []string{"/info/refs", "/git-upload-pack", "/git-receive-pack"} {
			transfers.Paths = append(transfers.Paths, "/"+repo+service, "/"+repo+".git"+service)
		}
		transfers.Paths = append(transfers.Paths, "/"+repo+".git/info/lfs/**")
		root := api + "/repos/" + repo
		reads.Paths = append(reads.Paths, root+"/**")
		if f.PushBranches == nil {
			writes.Paths = append(writes.Paths, root+"/**")
			continue
		}
		writes.Methods = []string{"POST", "PATCH"}
		for _, part := range nonBranchPaths {
			writes.Paths = append(writes.Paths, root+part)
		}
	}
	switch {
	case !f.IsAPI(host, path):
		return permits([]Rule{transfers}, method, path)
	case f.GraphQL:
		return permits([]Rule{reads, writes, {Paths: []string{f.graphQLPath()}}}, method, path)
	}
	return permits([]Rule{reads, writes}, method, path)
}

// ordinaryCharacter stands for a character that only a wildcard matches.
const ordinaryCharacter = "\uFFFD"

var (
	escapedDelimiter = lazy.Regexp(`%(?:23|3[fF])`)
	escapedEscape    = lazy.Regexp(`%25([0-9a-fA-F]{2})`)
)

// pathForms returns the paths that are judged in place of a request's. All must be permitted.
//
// That is the path itself, except on a forge's API. It takes the names of branches, labels
// and files in its paths, and those can have #, ? and %XX, which CheckPath refuses. There
// the forms are the path with these as ordinary characters, and what a server would see
// that decoded it twice or ended it at the # or ?.
func pathForms(path string, forgeAPI bool) []string {
	if !forgeAPI || len(path) > MaxPathLength {
		return []string{path}
	}
	var forms []string
	for _, decoded := range []string{escapedEscape().ReplaceAllString(path, ordinaryCharacter+"${1}"), escapedEscape().ReplaceAllString(path, "%${1}")} {
		forms = append(forms, escapedDelimiter().ReplaceAllString(decoded, ordinaryCharacter), escapedDelimiter().Split(decoded, 2)[0])
	}
	return slices.Compact(forms)
}

// permitsForms is like permits, for each of a path's forms.
func permitsForms(rules []Rule, method, path string, forgeAPI bool) (bool, error) {
	for _, form := range pathForms(cmp.Or(path, "/"), forgeAPI) {
		if ok, err := permits(rules, method, form); !ok {
			return false, err
		}
	}
	return true, nil
}
