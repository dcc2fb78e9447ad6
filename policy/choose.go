package policy

import (
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// childSuffix is what Nomad adds to a job's ID to name a dispatched or periodic
// run of it. Nomad tells a driver nothing else of the parent.
var childSuffix = lazy.Regexp(`(?s)/(dispatch|periodic)-.*`)

// ParentJob returns the ID of the job that one was dispatched or launched from, or else its own.
func ParentJob(id string) string { return childSuffix().ReplaceAllString(id, "") }

// isBuiltIn reports whether profileFor made the profile, because the operator wrote none.
func (p *profile) isBuiltIn() bool { return p.Name == "" }

// profileFor chooses a request's profile. Of those that cover it, one that lists
// jobs comes before one that does not, and a tie is refused: no order of files or
// blocks ever decides.
func (p *Policy) profileFor(req Request) (*profile, error) {
	switch {
	case req.Operator && len(p.profiles) == 0:
		return &profile{Isolations: plan.Isolations(), Credentials: names(p.credentials), Observe: true, Audit: plan.Audit{Level: plan.AuditOff}, Privileged: true}, nil
	case p.isAbsent():
		return &profile{Isolations: []plan.Isolation{plan.CloudHypervisor}, Images: []string{anyRegistryImage}}, nil
	}

	job := ParentJob(req.Job)
	var forJob, forNamespace, forOtherJobs []string
	for _, name := range names(p.profiles) {
		switch profile := p.profiles[name]; {
		case !matchAny(profile.Namespaces, req.Namespace):
		case profile.Jobs == nil:
			forNamespace = append(forNamespace, name)
		case matchAny(profile.Jobs, job):
			forJob = append(forJob, name)
		default:
			forOtherJobs = append(forOtherJobs, name)
		}
	}

	at, namespace := newRootLocation().field("namespace").withValue(req.Namespace), message.Quote(req.Namespace)
	switch {
	case len(forJob) == 1:
		return p.profiles[forJob[0]], nil
	case len(forJob) > 1:
		at.reportf("job %s in %s is listed by several profiles (%s): the operator must leave it in only one", message.Quote(job), namespace, message.List(forJob))
	case len(forNamespace) == 1:
		return p.profiles[forNamespace[0]], nil
	case len(forNamespace) > 1:
		at.reportf("%s is covered by several profiles (%s): the operator must leave it in only one", namespace, message.List(forNamespace))
	case len(forOtherJobs) > 0:
		at.reportf("no profile of the policy covers job %s in %s: have the operator add it to the jobs of a profile (%s)", message.Quote(job), namespace, message.List(forOtherJobs))
	default:
		at.reportf("no profile of the policy covers namespace %s: use another namespace, or have the operator add it to a profile's namespaces", namespace)
	}
	return nil, at.err()
}

// PermittedIsolations returns the isolations that some Nomad job may use, strongest first.
func (p *Policy) PermittedIsolations() []plan.Isolation {
	if p.isAbsent() {
		return []plan.Isolation{plan.CloudHypervisor}
	}
	var permitted []plan.Isolation
	for _, profile := range p.profiles {
		permitted = append(permitted, profile.Isolations...)
	}
	return slices.DeleteFunc(plan.Isolations(), func(i plan.Isolation) bool { return !slices.Contains(permitted, i) })
}

// parseNamePatterns reads names in which * may stand for any text. Expected says what a
// bad entry is not, and what to write instead.
func parseNamePatterns(at location, entries []string, expected string) (patterns []string) {
	for at, entry := range each(at, entries) {
		pattern := strings.TrimSpace(entry)
		if !syntax.Name.MatchString(strings.ReplaceAll(pattern, "*", "x")) {
			at.reportf("%s is not %s", message.Quote(pattern), expected)
		}
		patterns = append(patterns, pattern)
	}
	return patterns
}

func matchAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return glob.MatchSegment(pattern, name) })
}

// parseJobs reads a profile's jobs. Nil stands for all.
func parseJobs(at location, entries []string) (patterns []string) {
	if entries != nil && len(entries) == 0 {
		at.reportf("the list is empty: leave it out to cover every job")
	}
	for at, entry := range each(at, entries) {
		pattern := strings.TrimSpace(entry)
		switch {
		case pattern == "" || strings.Contains(pattern, " ") || message.Printable(pattern) != pattern:
			at.reportf("%s is not a job's ID: write one with no spaces, and * as a wildcard", message.Quote(entry))
		case childSuffix.MatchString(pattern):
			at.reportf("a dispatched or periodic job goes by its parent's ID: write %s", message.Quote(childSuffix().ReplaceAllString(pattern, "")))
		}
		patterns = append(patterns, pattern)
	}
	return patterns
}
