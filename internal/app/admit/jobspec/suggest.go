package jobspec

import (
	"fmt"
	"strings"

	"github.com/agext/levenshtein"
)

// unknownSetting says that a name is not among the known ones, and which may have been meant.
func unknownSetting(name string, known []string) string {
	name = fmt.Sprintf("%.100s", name)
	best, least := "", 3
	for _, candidate := range known {
		if distance := levenshtein.Distance(strings.ToLower(name), candidate, nil); distance < least {
			best, least = candidate, distance
		}
	}
	switch {
	case best != "":
		return fmt.Sprintf("%q is not expected here. Did you mean %q?", name, best)
	case len(known) == 0:
		return fmt.Sprintf("%q is not expected here", name)
	}
	return fmt.Sprintf("%q is not expected here: choose from %s", name, strings.Join(known, ", "))
}
