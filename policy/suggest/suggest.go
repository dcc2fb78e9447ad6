// Package suggest works out the egress block that some recorded runs needed.
package suggest

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Egress collects the events of some runs, which may have been hostile.
type Egress struct {
	// needed holds the endpoints that were reached, or that only the allow list lacked.
	needed map[plan.Endpoint]bool
	// denied holds each endpoint's first denial that no allow list would lift.
	denied map[plan.Endpoint]string
}

// NewEgress returns a suggestion that allows nothing.
func NewEgress() *Egress { return &Egress{map[plan.Endpoint]bool{}, map[plan.Endpoint]string{}} }

// Add takes an event of any type into account.
func (s *Egress) Add(e record.Event) {
	if e.Type != record.TypeNet {
		return
	}
	endpoint := plan.Endpoint{Host: plan.Host(e.Host), Port: e.Port}
	if e.Verdict == record.Allow || e.Code == plan.DenyNotAllowed {
		s.needed[endpoint] = true
	} else if s.denied[endpoint] == "" {
		s.denied[endpoint] = e.Summary()
	}
}

// String returns the block as HCL, after comments that list the other denials.
func (s *Egress) String() string {
	var leftOut, listed []string
	for endpoint, denial := range s.denied {
		if s.needed[endpoint] {
			listed = append(listed, denial)
		} else {
			leftOut = append(leftOut, denial)
		}
	}
	return comment("Left out, because the allow list is not what refused them:", leftOut) +
		comment("Listed, but look at what else the runs tried there:", listed) +
		s.block()
}

func comment(heading string, lines []string) string {
	if len(lines) == 0 {
		return ""
	}
	slices.Sort(lines)
	return "# " + heading + "\n#   " + strings.Join(lines, "\n#   ") + "\n"
}

// block uses no wildcard or preset, which would open other hosts. It leaves out any
// host that is not canonical.
func (s *Egress) block() string {
	entries := map[string]bool{}
	for e := range s.needed {
		if e.Valid() {
			entries[e.Entry()] = true
		}
	}
	if len(entries) == 0 {
		return "egress {\n  allow = []\n}\n"
	}
	var b strings.Builder
	b.WriteString("egress {\n  allow = [\n")
	for _, entry := range slices.Sorted(maps.Keys(entries)) {
		fmt.Fprintf(&b, "    %q,\n", entry)
	}
	b.WriteString("  ]\n}\n")
	return b.String()
}
