package policy

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
)

const (
	defaultApprovalTimeout = 10 * time.Minute
	maxApprovalTimeout     = day
)

// An Approval marks requests that wait for somebody's decision. It permits
// nothing that would be refused without it.
type Approval struct {
	Requests Rule `json:"requests"`
	// Approvers maps names to public keys, each as a line of authorized_keys.
	Approvers map[string]string `json:"approvers"`
	Timeout   time.Duration     `json:"timeout_ns"`
}

// ApprovalFor returns the first approval that marks a request under any of its methods.
func (c Credential) ApprovalFor(methods []string, escapedPath string) (Approval, bool) {
	forms := []string{escapedPath}
	if c.GitHub != nil {
		forms = pathForms(GitHubAPI, escapedPath)
	}
	for _, a := range c.Approvals {
		for _, form := range forms {
			if slices.ContainsFunc(methods, func(method string) bool { return a.marks(method, form) }) {
				return a, true
			}
		}
	}
	return Approval{}, false
}

// marks errs the other way from permits: it is enough that some server might take
// the request for a marked one.
func (a Approval) marks(method, path string) bool {
	rule := a.Requests
	if len(rule.Methods) > 0 && !slices.Contains(rule.Methods, strings.ToUpper(strings.TrimSpace(method))) {
		return false
	}
	if len(rule.Paths) == 0 || checkPath(path) != nil {
		return true
	}
	loosely := func(r reading, path string) []string {
		segments := r.segments(path)
		for i, segment := range segments {
			segments[i] = strings.ToLower(strings.TrimRight(segment, ". "))
		}
		return slices.DeleteFunc(segments, func(s string) bool { return s == "" })
	}
	for _, r := range readings {
		segments := loosely(r, path)
		if slices.ContainsFunc(rule.Paths, func(p string) bool { return matchSegments(loosely(r, p), segments) }) {
			return true
		}
	}
	return false
}

type approvalBlock struct {
	Methods   []string          `hcl:"methods,optional"`
	Paths     []string          `hcl:"paths,optional"`
	Approvers map[string]string `hcl:"approvers"`
	Timeout   string            `hcl:"timeout,optional"`
}

func (b approvalBlock) parse(at report) Approval {
	a := Approval{Requests: parseRequests(at, b.Methods, b.Paths), Approvers: map[string]string{}}
	var err error
	a.Timeout, err = ParseDuration(cmp.Or(b.Timeout, formatDuration(defaultApprovalTimeout)))
	if !at.field("timeout").add(err) && (a.Timeout < time.Second || a.Timeout > maxApprovalTimeout) {
		at.field("timeout").addf("it must be from 1s to %s", formatDuration(maxApprovalTimeout))
	}

	at = at.field("approvers")
	if len(b.Approvers) == 0 {
		at.addf(`name at least one, as in { alice = "ssh-ed25519 AAAA..." }`)
	}
	for _, name := range names(b.Approvers) {
		key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(b.Approvers[name]))
		switch {
		case !nameSyntax.MatchString(name):
			at.addf("%s is not a name: use letters, digits, -, _ and .", quote(name))
		case err != nil || key.Type() != ssh.KeyAlgoED25519:
			at.addf("%s needs a public Ed25519 key: paste the .pub file that `ssh-keygen -t ed25519` writes", name)
		default:
			a.Approvers[name] = strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key)))
		}
	}
	return a
}
