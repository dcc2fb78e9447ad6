package policy

import (
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// gitHubRequests are git, pull requests, issues and reads, of which [plan.Forge] may permit fewer.
func gitHubRequests(api, graphQL string) []plan.Rule {
	// These reads return secrets: a webhook's address, a variable's value, a leaked key that was found.
	secrets := []string{"/hooks*/**", "/actions/*variables*/**", "/environments/*/variables*/**", "/secret-scanning/**"}
	return []plan.Rule{
		{Methods: []string{"GET", "HEAD"}, Paths: []string{"/**"}, Except: slices.Concat(under(api+"/repos/*/*", secrets...), under(api+"/orgs/*", secrets...))},
		{Methods: []string{"POST"}, Paths: []string{"/*/*/git-upload-pack", "/*/*/git-receive-pack", "/*/*.git/info/lfs/**", graphQL}},
		{Methods: []string{"POST", "PUT", "PATCH", "DELETE"}, Paths: under(api+"/repos/*/*", "/pulls/**", "/issues/**", "/git/**", "/contents/**", "/merges")},
	}
}

// gitLabRequests are the same for GitLab. Its reads are listed, since some return secrets, such as a project's variables.
func gitLabRequests() []plan.Rule {
	const project = plan.GitLabProjects + "*"
	reads := []string{"GET", "HEAD"}
	return []plan.Rule{
		{Methods: []string{"GET", "POST", "PUT"}, Paths: []string{"/**"}, Except: []string{"/api/**"}}, // the forge narrows this to git
		{Methods: reads, Paths: under("/api/v4", "/user", "/version", "/users", "/projects", "/groups", "/groups/*/projects", "/search", "/merge_requests", "/issues")},
		{Methods: reads, Paths: under(project, "", "/pipelines", "/pipelines/*", "/pipelines/*/jobs", "/jobs/**", "/labels/**", "/milestones/**", "/members/**", "/releases/**", "/search")},
		{Methods: []string{"GET", "HEAD", "POST", "PUT", "DELETE"}, Paths: under(project, "/merge_requests/**", "/issues/**", "/repository/**")},
	}
}

func under(prefix string, paths ...string) (joined []string) {
	for _, path := range paths {
		joined = append(joined, prefix+path)
	}
	return joined
}

// parseForge returns nil for a credential that is not for git.
func (b credentialBlock) parseForge(at location, p provider, protocol plan.Protocol) *plan.Forge {
	narrowed := b.Repos != nil || b.PushBranches != nil
	f := &plan.Forge{Kind: plan.PlainGit}
	if p.forge != nil {
		f.Kind = *p.forge
	}
	if f.IsGitHub() {
		// GraphQL gets around whatever goes by a request's path, so with any of that it must be asked for.
		f.GraphQL = b.GraphQL || !narrowed && b.Paths == nil && b.Approvals == nil
		f.AnyMutation = b.GraphQL && b.Paths != nil && b.PushBranches == nil
	} else if b.GraphQL {
		at.field("graphql").reportf(`only GitHub's GraphQL can be checked: remove it, or set provider to "github" or "github-enterprise"`)
	}
	if f.Kind == plan.PlainGit {
		switch {
		case !narrowed:
			return nil
		case p.inject != nil:
			at.field("provider").reportf(`it is not a git host, so repos and push_branches do not apply: remove them, or choose "github", "github-enterprise", "gitlab" or no provider`)
		case b.Paths != nil:
			at.field("paths").reportf("with repos or push_branches this host gets only git's own requests, since an API that Paddock does not know could get around them: " +
				`remove paths, or set provider to "github-enterprise" or "gitlab"`)
		}
	}

	if b.Repos != nil && len(b.Repos) == 0 {
		at.field("repos").reportf("the list is empty: name some repositories, or leave it out to permit all")
	}
	for at, repo := range each(at.field("repos"), b.Repos) {
		f.Repos = append(f.Repos, parseRepo(at, repo, f, protocol))
	}
	if b.PushBranches != nil {
		f.PushBranches = []string{}
	}
	for at, branch := range each(at.field("push_branches"), b.PushBranches) {
		branch = strings.TrimPrefix(strings.TrimSpace(branch), "refs/heads/")
		if branch == "" || strings.HasPrefix(branch, "refs/") {
			at.reportf(`%s is not a branch: write a name or a pattern, such as "agent/**"`, message.Quote(branch))
		}
		at.report(glob.Check(branch))
		f.PushBranches = append(f.PushBranches, branch)
	}
	return f
}

func parseRepo(at location, entry string, f *plan.Forge, protocol plan.Protocol) string {
	repo := strings.TrimSuffix(strings.Trim(strings.TrimSpace(entry), "/"), ".git")
	example, anyDepth := strings.ReplaceAll(repo, "*", "x"), strings.Contains(repo, "**")
	switch {
	case f.IsGitHub():
		// A name, unlike an owner, may start with a hyphen.
		owner, name, _ := strings.Cut(example, "/")
		if !plan.IsRepository(owner) || !plan.IsRepository(strings.TrimLeft(name, "-")) || strings.Contains(name, "/") || anyDepth {
			at.reportf(`%s is not a repository: write OWNER/NAME, such as "acme/app" or "acme/*"`, message.Quote(repo))
		}
	case !plan.IsRepository(example):
		at.reportf(`%s is not a repository: write its path on the host, such as "acme/app" or "acme/tools/*"`, message.Quote(repo))
	case f.Kind == plan.GitLab && !anyDepth && !strings.Contains(repo, "/"):
		at.reportf(`%s is not a project: write GROUP/NAME, or "GROUP/**" for all of a group`, message.Quote(repo))
	case f.Kind == plan.PlainGit && protocol == plan.ProtocolHTTP && anyDepth:
		at.reportf("%s could match the paths of an API that Paddock does not know: write a * for each level", message.Quote(repo))
	default:
		at.report(glob.Check(repo))
	}
	return repo
}
