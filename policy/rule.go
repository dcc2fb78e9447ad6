package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// A Rule restricts a host to some HTTP requests. An empty list restricts
// nothing. Where several rules of one party apply, a request needs only one.
type Rule struct {
	Host    Destination `json:"host,omitzero"`
	Methods []string    `json:"methods,omitempty"`
	Paths   []string    `json:"paths,omitempty"`
}

const maxPathLength = 8 << 10

var (
	methodSyntax  = lazySyntax(`^[A-Z][A-Z_-]{0,31}$`)
	percentEscape = regexp.MustCompile(`%[0-9a-fA-F]{2}`)
)

func (r Rule) String() string {
	return cmp.Or(strings.Join(r.Methods, "|"), "any method") + " " + cmp.Or(strings.Join(r.Paths, " or "), "on any path")
}

// ruleFor writes the rule that would permit a request.
func ruleFor(endpoint Endpoint, method, path string) string {
	return fmt.Sprintf("a rule with host = %q, methods = [%s] and paths = [%s]", endpoint.entry(), quote(method), quote(cmp.Or(path, "/")))
}

// A reading is one way in which servers split a path into segments. They differ
// over %2F and over ;parameters, and we cannot know which kind is upstream, so
// a path must be permitted under every reading.
type reading struct{ splitsEncodedSlash, dropsParameters bool }

var readings = []reading{{false, false}, {false, true}, {true, false}, {true, true}}

// segments splits and decodes a path that has passed checkPath's test of its escapes.
func (r reading) segments(path string) []string {
	var out []string
	for raw := range strings.SplitSeq(strings.TrimPrefix(path, "/"), "/") {
		decoded, _ := url.PathUnescape(raw)
		parts := []string{decoded}
		if r.splitsEncodedSlash {
			parts = strings.Split(decoded, "/")
		}
		for _, part := range parts {
			if r.dropsParameters {
				part, _, _ = strings.Cut(part, ";")
			}
			out = append(out, part)
		}
	}
	return out
}

// checkPath refuses a path that a server might take for a different one.
func checkPath(path string) error {
	if len(path) > maxPathLength {
		return fmt.Errorf("the path is longer than %s", Size(maxPathLength))
	}
	decoded, err := url.PathUnescape(path)
	switch {
	case !strings.HasPrefix(path, "/"):
		return errors.New("the path does not start with /")
	case err != nil:
		return errors.New("the path has a malformed % escape")
	case percentEscape.MatchString(decoded):
		return errors.New("the path is escaped twice")
	case !utf8.ValidString(decoded) || strings.ContainsFunc(decoded, unicode.IsControl):
		return errors.New("the path has a control character or invalid UTF-8")
	case strings.Contains(decoded, `\`):
		return errors.New("the path has a backslash")
	case strings.ContainsAny(decoded, "?#"):
		return errors.New("the path has a ? or #, and rules do not see queries or fragments")
	}
	segments := reading{splitsEncodedSlash: true, dropsParameters: true}.segments(path)
	for i, segment := range segments {
		switch {
		case segment == "" && i < len(segments)-1:
			return errors.New("the path has an empty segment (//)")
		case segment != "" && strings.Trim(segment, ". ") == "": // Windows servers drop trailing dots and spaces
			return errors.New("the path has a dot segment")
		}
	}
	return nil
}

// permits reports whether some rule permits a request. It fails if the answer
// depends on a path that cannot be judged.
func permits(rules []Rule, method, path string) (bool, error) {
	var patterns []string
	for _, r := range rules {
		if len(r.Methods) > 0 && !slices.Contains(r.Methods, method) {
			continue
		}
		if len(r.Paths) == 0 {
			return true, nil
		}
		patterns = append(patterns, r.Paths...)
	}
	if len(patterns) == 0 {
		return false, nil
	}
	path = cmp.Or(path, "/")
	if err := checkPath(path); err != nil {
		return false, err
	}
	for _, r := range readings {
		segments := r.segments(path)
		if !slices.ContainsFunc(patterns, func(p string) bool { return matchSegments(r.segments(p), segments) }) {
			return false, nil
		}
	}
	return true, nil
}

func (s RuleSpec) parse(at report) Rule {
	host, err := parseDestination(s.Host)
	at.field("host").add(err)
	rule := parseRequests(at, s.Methods, s.Paths)
	rule.Host = host
	return rule
}

// parseRequests returns a rule with no host.
func parseRequests(at report, methods, paths []string) (rule Rule) {
	// An empty list would read as "nothing" and act as "everything".
	if methods != nil && len(methods) == 0 {
		at.field("methods").addf("the list is empty: name some methods, or leave it out to permit all")
	}
	if paths != nil && len(paths) == 0 {
		at.field("paths").addf("the list is empty: name some paths, or leave it out to permit all")
	}
	for at, method := range each(at.field("methods"), methods) {
		upper := strings.ToUpper(strings.TrimSpace(method))
		if !methodSyntax.MatchString(upper) {
			at.addf(`%s is not an HTTP method: write one to an entry, such as "GET", or leave the list out to permit all`, quote(method))
		}
		rule.Methods = append(rule.Methods, upper)
	}
	for at, path := range each(at.field("paths"), paths) {
		path = strings.TrimSpace(path)
		if err := cmp.Or(checkPath(path), checkGlob(path)); err != nil {
			at.addf("%s: %v", quote(path), err)
		}
		rule.Paths = append(rule.Paths, path)
	}
	return rule
}
