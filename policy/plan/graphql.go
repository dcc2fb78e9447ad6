package plan

import (
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// These are the mutations of GitHub's GraphQL API that a credential permits by default.
var (
	// nonBranchMutations change pull requests and issues, and move no branch.
	nonBranchMutations = strings.Fields(`
		createPullRequest updatePullRequest closePullRequest reopenPullRequest markPullRequestReadyForReview convertPullRequestToDraft
		requestReviews requestReviewsByLogin addPullRequestReview updatePullRequestReview submitPullRequestReview dismissPullRequestReview
		deletePullRequestReview addPullRequestReviewComment updatePullRequestReviewComment deletePullRequestReviewComment
		addPullRequestReviewThread addPullRequestReviewThreadReply resolveReviewThread unresolveReviewThread markFileAsViewed unmarkFileAsViewed
		createIssue updateIssue closeIssue reopenIssue pinIssue unpinIssue addSubIssue removeSubIssue reprioritizeSubIssue unmarkIssueAsDuplicate
		addComment updateIssueComment deleteIssueComment minimizeComment unminimizeComment addReaction removeReaction lockLockable unlockLockable
		addLabelsToLabelable removeLabelsFromLabelable clearLabelsFromLabelable
		addAssigneesToAssignable removeAssigneesFromAssignable replaceActorsForAssignable __typename`)
	// branchMutations do what a push can.
	branchMutations = strings.Fields(`
		mergePullRequest enablePullRequestAutoMerge disablePullRequestAutoMerge enqueuePullRequest dequeuePullRequest
		updatePullRequestBranch revertPullRequest createLinkedBranch createCommitOnBranch mergeBranch createRef updateRef updateRefs deleteRef`)
)

// ChecksGraphQL reports whether a request is one for GraphQL whose mutations must pass [Credential.Mutation].
func (c Credential) ChecksGraphQL(escapedPath string) bool {
	path, _ := url.PathUnescape(escapedPath) // no rule permits a path that fails
	return c.Forge.IsGitHub() && c.Forge.GraphQL && !c.Forge.AnyMutation && strings.TrimSuffix(path, "/") == c.Forge.graphQLPath()
}

// Mutation judges one mutation of a request for which ChecksGraphQL holds.
func (c Credential) Mutation(name string) Verdict {
	if slices.Contains(nonBranchMutations, name) || slices.Contains(branchMutations, name) && !c.LimitsPushes() {
		return Verdict{Allow: true}
	}
	why := "is for git, pull requests, issues and reads"
	fix := fmt.Sprintf("the operator can permit every mutation with graphql = true and %q among the paths of that credential's block", c.Forge.graphQLPath())
	if c.LimitsPushes() {
		why, fix = "has push_branches", "use git or the REST API, or have the operator remove push_branches from that credential's block"
	}
	return Verdict{
		Code:   DenyCredentialScope,
		Reason: fmt.Sprintf("the GraphQL mutation %s is outside credential %q, which %s", message.Quote(name), c.Name, why),
		Fix:    fix,
	}
}
