package policy

import (
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func (b credentialBlock) parseGitHub(at report, p provider) *plan.GitHub {
	if !p.github {
		if b.Repos != nil || b.PushBranches != nil || b.GraphQL {
			at.addf(`repos, push_branches and graphql need provider = "github"`)
		}
		return nil
	}
	g := &plan.GitHub{GraphQL: b.GraphQL}
	if b.Repos != nil && len(b.Repos) == 0 {
		at.field("repos").addf("the list is empty: name some repositories, or leave it out to permit all")
	}
	for at, repo := range each(at.field("repos"), b.Repos) {
		repo = strings.TrimSuffix(strings.TrimSpace(repo), ".git")
		owner, name, _ := strings.Cut(strings.ReplaceAll(repo, "*", "x"), "/")
		// A name, unlike an owner, may start with a dot.
		if !syntax.Name.MatchString(owner) || !syntax.Name.MatchString(strings.TrimLeft(name, "._-")) || strings.Contains(repo, "**") {
			at.addf(`%s is not a repository: write OWNER/NAME, such as "acme/app" or "acme/*"`, message.Quote(repo))
		}
		g.Repos = append(g.Repos, repo)
	}
	if b.PushBranches != nil {
		g.PushBranches = []string{}
	}
	for at, branch := range each(at.field("push_branches"), b.PushBranches) {
		branch = strings.TrimPrefix(strings.TrimSpace(branch), "refs/heads/")
		if branch == "" || strings.HasPrefix(branch, "refs/") {
			at.addf(`%s is not a branch: write a name or a pattern, such as "agent/**"`, message.Quote(branch))
		}
		at.add(glob.Check(branch))
		g.PushBranches = append(g.PushBranches, branch)
	}
	return g
}
