// Package lazy puts off compiling regular expressions. A supervisor and a gateway start with every
// sandbox, and use few of those that their packages declare.
package lazy

import (
	"regexp"
	"sync"
)

// A Pattern returns a regular expression, which it compiles at its first use.
type Pattern func() *regexp.Regexp

// Regexp returns the pattern for an expression, which must be valid.
func Regexp(expression string) Pattern {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expression) })
}

// MatchString reports whether text matches.
func (p Pattern) MatchString(text string) bool { return p().MatchString(text) }
