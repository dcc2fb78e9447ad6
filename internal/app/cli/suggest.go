package cli

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func suggestCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "suggest RECORD...",
		Short: "Print the egress block that some runs needed",
		Long: `Print an egress block that allows each host that the recorded runs reached, or were
refused only because the allow list lacked it. Other denials are listed in comments.
Read the block before you use it: the workload chose these hosts.`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, names []string) error {
			s := newSuggestion()
			for _, name := range names {
				if _, err := readRecord(cmd.Context(), name, s.add); err != nil {
					return err
				}
			}
			_, err := fmt.Fprint(cmd.OutOrStdout(), s)
			return err
		},
	}
}

// A suggestion sorts the events of some runs by whether an allow list bears on them.
type suggestion struct {
	needed map[plan.Endpoint]bool
	// refused holds each endpoint's first denial that no allow list would lift.
	refused map[plan.Endpoint]string
}

func newSuggestion() suggestion {
	return suggestion{map[plan.Endpoint]bool{}, map[plan.Endpoint]string{}}
}

func (s suggestion) add(e record.Event) {
	endpoint := plan.Endpoint{Host: plan.Host(e.Host), Port: e.Port}
	switch {
	case e.Type != record.TypeNet:
	case e.Verdict == record.Allow, strings.HasPrefix(e.Reason, endpoint.String()+" is not in the allow list"):
		s.needed[endpoint] = true
	case s.refused[endpoint] == "":
		s.refused[endpoint] = e.Summary()
	}
}

// String returns HCL.
func (s suggestion) String() string {
	var leftOut, listed []string
	for endpoint, denial := range s.refused {
		if s.needed[endpoint] {
			listed = append(listed, denial)
		} else {
			leftOut = append(leftOut, denial)
		}
	}
	return comment("Left out, because the allow list is not what refused them:", leftOut) +
		comment("Listed, but look at what else the runs tried there:", listed) +
		policy.Suggest(slices.Collect(maps.Keys(s.needed)))
}

func comment(heading string, lines []string) string {
	if len(lines) == 0 {
		return ""
	}
	slices.Sort(lines)
	return "# " + heading + "\n#   " + strings.Join(lines, "\n#   ") + "\n"
}
