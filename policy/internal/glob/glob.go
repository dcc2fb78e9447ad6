// Package glob matches the patterns of policies. They have two wildcards and no other
// syntax, because the brackets, braces and question marks of a shell's are ordinary
// characters in a URL or an image reference. A * stands for any text within one segment,
// and a segment that is ** for any number of segments.
package glob

import (
	"errors"
	"strings"
)

// Check refuses a malformed pattern.
func Check(pattern string) error {
	for segment := range strings.SplitSeq(pattern, "/") {
		if segment != "**" && strings.Contains(segment, "**") {
			return errors.New("** must stand alone between slashes; * matches within a segment")
		}
	}
	return nil
}

// Match reports whether a path matches a pattern.
func Match(pattern, s string) bool {
	return MatchSegments(strings.Split(pattern, "/"), strings.Split(s, "/"))
}

// MatchSegments is [Match] for a pattern and a path that are split already.
func MatchSegments(pattern, segments []string) bool {
	return matchSequence(pattern, segments, "**", MatchSegment)
}

// MatchSegment reports whether one segment matches a pattern in which * is any text.
func MatchSegment(pattern, s string) bool {
	if s == "" {
		return pattern == "" // /users/* is not the listing at /users/
	}
	return matchSequence([]byte(pattern), []byte(s), '*', func(a, b byte) bool { return a == b })
}

// matchSequence matches a pattern in which star stands for any run of elements.
// Only the latest star is ever retried, so hostile input costs at most the
// product of the lengths. See https://research.swtch.com/glob.
func matchSequence[E comparable](pattern, s []E, star E, match func(E, E) bool) bool {
	p, i := 0, 0
	retryP, retryI := -1, 0
	for p < len(pattern) || i < len(s) {
		switch {
		case p < len(pattern) && pattern[p] == star:
			retryP, retryI = p, i+1
			p++
		case p < len(pattern) && i < len(s) && match(pattern[p], s[i]):
			p, i = p+1, i+1
		case retryP >= 0 && retryI <= len(s):
			p, i = retryP, retryI
		default:
			return false
		}
	}
	return true
}
