package policy

import (
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func (s RuleSpec) parse(at report) plan.Rule {
	host, err := plan.ParseDestination(s.Host)
	at.field("host").add(err)
	rule := parseRequests(at, s.Methods, s.Paths)
	rule.Host = host
	return rule
}

// parseRequests returns a rule with no host.
func parseRequests(at report, methods, paths []string) (rule plan.Rule) {
	// An empty list would read as "nothing" and act as "everything".
	if methods != nil && len(methods) == 0 {
		at.field("methods").addf("the list is empty: name some methods, or leave it out to permit all")
	}
	if paths != nil && len(paths) == 0 {
		at.field("paths").addf("the list is empty: name some paths, or leave it out to permit all")
	}
	for at, method := range each(at.field("methods"), methods) {
		upper := strings.ToUpper(strings.TrimSpace(method))
		if !syntax.Method.MatchString(upper) {
			at.addf(`%s is not an HTTP method: write one to an entry, such as "GET", or leave the list out to permit all`, message.Quote(method))
		}
		rule.Methods = append(rule.Methods, upper)
	}
	for at, path := range each(at.field("paths"), paths) {
		path = strings.TrimSpace(path)
		err := plan.CheckPath(path)
		if err == nil {
			err = glob.Check(path)
		}
		if err != nil {
			at.addf("%s: %v", message.Quote(path), err)
		}
		rule.Paths = append(rule.Paths, path)
	}
	return rule
}
