package policy

import (
	"fmt"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Suggest returns the egress block that allows these endpoints, in any order and
// with any repeats. It uses no wildcard or preset, which would open other hosts.
// The endpoints may come from a hostile run: one whose host is not canonical is left out.
func Suggest(needed []plan.Endpoint) string {
	entries := map[string]bool{}
	for _, e := range needed {
		if e.Valid() {
			entries[e.Entry()] = true
		}
	}
	if len(entries) == 0 {
		return "egress {\n  allow = []\n}\n"
	}
	var b strings.Builder
	b.WriteString("egress {\n  allow = [\n")
	for _, entry := range names(entries) {
		fmt.Fprintf(&b, "    %q,\n", entry)
	}
	b.WriteString("  ]\n}\n")
	return b.String()
}
