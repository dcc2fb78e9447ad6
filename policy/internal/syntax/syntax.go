// Package syntax has the regular expressions that policies and plans share.
package syntax

import (
	"regexp"
	"sync"
)

// Name matches the name of a profile, a credential, a volume and the like.
var Name = Lazy(`^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$`)

// A Pattern is a regular expression that is compiled at its first use. Counted repeats
// are slow to compile, and supervisors and gateways, which start with every sandbox,
// parse no policy.
type Pattern func() *regexp.Regexp

// Lazy returns the pattern for a regular expression.
func Lazy(expression string) Pattern {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })
}

// MatchString reports whether text matches.
func (s Pattern) MatchString(text string) bool { return s().MatchString(text) }

// Method matches an HTTP method.
var Method = Lazy(`^[A-Z][A-Z_-]{0,31}$`)
