package glob

import (
	"errors"
	"flag"
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestGlobAgreesWithRegexp(t *testing.T) {
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "300"), flag.Set("rapid.nofailfile", "true")); err != nil {
		t.Fatal(err)
	}
	rapid.Check(t, func(t *rapid.T) {
		pattern := rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "*", "**", "a*", "*b", "a*a*b"}), 1, 4).Draw(t, "pattern")
		var expr strings.Builder
		for _, segment := range pattern {
			if segment == "**" {
				expr.WriteString("(/[^/]+)*")
			} else {
				expr.WriteString("/" + strings.ReplaceAll(segment, "*", "[^/]*"))
			}
		}
		model := regexp.MustCompile("^" + expr.String() + "$")
		for _, path := range rapid.SliceOfN(rapid.StringMatching(`(/[ab]{1,3}){1,4}`), 20, 20).Draw(t, "paths") {
			if got := Match("/"+strings.Join(pattern, "/"), path); got != model.MatchString(path) {
				t.Fatalf("%s: got %v", path, got)
			}
		}
	})
}
