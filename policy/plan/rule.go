package plan

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// A Rule restricts a host to some HTTP requests. An empty list restricts
// nothing. Where several rules of one party apply, a request needs only one.
type Rule struct {
	Host    Destination `json:"host,omitzero"`
	Methods []string    `json:"methods,omitempty"`
	Paths   []string    `json:"paths,omitempty"`
	// Except takes paths out of Paths. Only a provider's own rules have it.
	Except []string `json:"except,omitempty"`
}

// MaxPathLength is the longest path that a rule can judge.
const MaxPathLength = 8 << 10

var percentEscape = lazy.Regexp(`%[0-9a-fA-F]{2}`)

func (r Rule) String() string {
	text := cmp.Or(strings.Join(r.Methods, "|"), "any method") + " " + cmp.Or(strings.Join(r.Paths, " or "), "on any path")
	if len(r.Except) > 0 {
		text += " except " + strings.Join(r.Except, " or ")
	}
	return text
}

// describeRequest names a request in a verdict.
func describeRequest(to Endpoint, method, path string) string {
	return fmt.Sprintf("%s on %s", message.Quote(method+" "+path), to)
}

// ruleFor writes the rule that would permit a request.
func ruleFor(endpoint Endpoint, method, path string) string {
	return fmt.Sprintf("a rule with host = %q, methods = [%s] and paths = [%s]", endpoint.Entry(), message.Quote(method), message.Quote(cmp.Or(path, "/")))
}

// A pathSplitter is one way in which servers split a path into segments. They differ
// over %2F and over ;parameters, and we cannot know which kind is upstream, so
// a path must be permitted however it is split.
type pathSplitter struct{ splitsEncodedSlash, dropsParameters bool }

var pathSplitters = []pathSplitter{{false, false}, {false, true}, {true, false}, {true, true}}

// segments splits and decodes a path that has passed CheckPath's test of its escapes.
func (r pathSplitter) segments(path string) []string {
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

// CheckPath refuses a path that a server might take for a different one.
func CheckPath(path string) error {
	if len(path) > MaxPathLength {
		return fmt.Errorf("the path is longer than %s", Size(MaxPathLength))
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
	segments := pathSplitter{splitsEncodedSlash: true, dropsParameters: true}.segments(path)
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

// ambiguousPath denies a request whose path has failed [CheckPath].
func ambiguousPath(format string, args ...any) Verdict {
	return Verdict{Code: DenyAmbiguousPath, Reason: fmt.Sprintf(format, args...), Fix: "send the path in its plain form"}
}

// permits reports whether some rule permits a request. It fails if the answer
// depends on a path that cannot be judged.
func permits(rules []Rule, method, path string) (bool, error) {
	var candidates []Rule
	for _, r := range rules {
		if len(r.Methods) > 0 && !slices.Contains(r.Methods, method) {
			continue
		}
		if len(r.Paths) == 0 {
			return true, nil
		}
		candidates = append(candidates, r)
	}
	if len(candidates) == 0 {
		return false, nil
	}
	path = cmp.Or(path, "/")
	if err := CheckPath(path); err != nil {
		return false, err
	}
	for _, r := range pathSplitters {
		segments := r.segments(path)
		matches := func(pattern string) bool { return glob.MatchSegments(r.segments(pattern), segments) }
		covers := func(rule Rule) bool {
			return slices.ContainsFunc(rule.Paths, matches) && !slices.ContainsFunc(rule.Except, matches)
		}
		if !slices.ContainsFunc(candidates, covers) {
			return false, nil
		}
	}
	return true, nil
}
