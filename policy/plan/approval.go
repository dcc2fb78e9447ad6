package plan

import (
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/policy/internal/glob"
)

// An Approval selects requests that wait for somebody's decision. It permits
// nothing that would be refused without it.
type Approval struct {
	Requests Rule `json:"requests"`
	// Approvers maps names to public keys, each as a line of authorized_keys.
	Approvers map[string]string `json:"approvers"`
	Timeout   time.Duration     `json:"timeout_ns"`
}

// ApprovalFor returns the first approval that may match a request under any of its methods.
func (c Credential) ApprovalFor(methods []string, escapedPath string) (Approval, bool) {
	forms := slices.Concat(pathForms(escapedPath, c.Forge != nil), pathForms(c.Forge.withPlainProject(escapedPath), c.Forge != nil))
	for _, a := range c.Approvals {
		for _, form := range forms {
			if slices.ContainsFunc(methods, func(method string) bool { return a.mayMatch(method, form) }) {
				return a, true
			}
		}
	}
	return Approval{}, false
}

// mayMatch reports whether any server might read the request as one that needs this
// approval. An ambiguous path matches, so that no spelling of a path avoids approval.
func (a Approval) mayMatch(method, path string) bool {
	rule := a.Requests
	if len(rule.Methods) > 0 && !slices.Contains(rule.Methods, strings.ToUpper(strings.TrimSpace(method))) {
		return false
	}
	if len(rule.Paths) == 0 || CheckPath(path) != nil {
		return true
	}
	loosely := func(r pathSplitter, path string) []string {
		segments := r.segments(path)
		for i, segment := range segments {
			segments[i] = strings.ToLower(strings.TrimRight(segment, ". "))
		}
		return slices.DeleteFunc(segments, func(s string) bool { return s == "" })
	}
	for _, r := range pathSplitters {
		segments := loosely(r, path)
		if slices.ContainsFunc(rule.Paths, func(p string) bool { return glob.MatchSegments(loosely(r, p), segments) }) {
			return true
		}
	}
	return false
}
