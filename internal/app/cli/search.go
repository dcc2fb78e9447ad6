package cli

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
)

// exitIncomplete is the status of a search whose answer may lack something.
const exitIncomplete = 3

// maxNamedDoubts is how many doubtful records a search names on standard error.
const maxNamedDoubts = 10

func searchCommand() *cobra.Command {
	var (
		options clientOptions
		filter  filterOptions
		sumBy   string
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:   "search",
		Short: "Find sandboxes, running or ended, by what they reached and used; exit 3 if the answer is incomplete",
		Long: `List the sandboxes that have all the labels, and a connection or request that passes every
other filter. The figures are those of such connections and requests. With --nomad each node
searches its own records, which takes the system job in jobs/records.nomad.hcl.`,
		Example: "  paddock audit search --nomad --host pastebin.com --since 24h\n  paddock audit search --nomad --since 7d --sum-by label:team",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			query, err := filter.query(options.searchNamespace())
			if err != nil {
				return err
			}
			printAnswer := printMatches
			if cmd.Flags().Changed("sum-by") {
				grouping, err := client.ParseGrouping(sumBy)
				if err != nil {
					return fmt.Errorf("--sum-by: %w", err)
				}
				printAnswer = func(out io.Writer, matches []client.Match, asJSON bool) error {
					return printSums(out, sumBy, grouping.Sum(matches), asJSON)
				}
			}
			c, err := options.open()
			if err != nil {
				return err
			}
			defer c.Close()
			found, err := c.Search(cmd.Context(), query)
			if err != nil {
				return err
			}
			if err := printAnswer(cmd.OutOrStdout(), found.Matches, asJSON); err != nil {
				return err
			}
			if len(found.Namespaces) > 0 && !asJSON {
				say("searched only the namespaces: " + strings.Join(found.Namespaces, ", "))
			}
			return sayWhatIsMissing(found)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	filter.declare(flags)
	flags.StringVar(&sumBy, "sum-by", "", "print spending summed by `GROUP`: namespace, job, model or label:KEY")
	flags.BoolVar(&asJSON, "json", false, "print one JSON array")
	options.declare(flags)
	return cmd
}

func printMatches(out io.Writer, matches []client.Match, asJSON bool) error {
	if asJSON {
		return printJSONList(out, matches)
	}
	rows := [][]any{{"RECORD", "NAMESPACE", "JOB", "NODE", "STATUS", "STARTED", "ALLOWED", "DENIED", "TOKENS", "MATCH"}}
	for _, m := range matches {
		status, match := cmp.Or(m.Outcome, "unsealed"), "yes"
		if m.Running {
			status = "running"
		}
		if m.Unproven {
			match = "possibly"
		}
		rows = append(rows, []any{
			shortRecord(m), m.Namespace, cmp.Or(m.Job, "-"), cmp.Or(m.NodeName, "-"), status, m.CreatedAt.Local().Format(time.DateTime),
			m.Allowed, m.Denied, summary.TotalTokens(m.Models), match,
		})
	}
	return printTable(out, rows)
}

// shortRecord returns a name for `paddock audit show`.
func shortRecord(m client.Match) string {
	if m.Node == "" {
		return m.Record
	}
	return fmt.Sprintf("%.8s/%s/%d", m.Alloc, m.Task, m.Attempt)
}

func printSums(out io.Writer, by string, sums []client.Sum, asJSON bool) error {
	if asJSON {
		return printJSONList(out, sums)
	}
	rows := [][]any{{strings.ToUpper(strings.TrimPrefix(by, "label:")), "SANDBOXES", "REQUESTS", "INPUT", "OUTPUT", "ESTIMATED"}}
	for _, s := range sums {
		rows = append(rows, []any{cmp.Or(s.Group, "-"), s.Sandboxes, s.Requests, s.InputTokens, s.OutputTokens, s.EstimatedTokens})
	}
	return printTable(out, rows)
}

// sayWhatIsMissing returns [exitIncomplete] if it had anything to say.
func sayWhatIsMissing(found client.Findings) error {
	var lines []string
	doubts := 0
	for _, gap := range found.Gaps {
		lines = append(lines, gap.Error())
	}
	for _, m := range found.Matches {
		if m.Doubt != "" {
			doubts++
			if doubts <= maxNamedDoubts {
				lines = append(lines, shortRecord(m)+": "+m.Doubt)
			}
		}
	}
	if doubts > maxNamedDoubts {
		lines = append(lines, fmt.Sprintf("%d more records are in doubt, which --json gives", doubts-maxNamedDoubts))
	}
	if lines == nil {
		return nil
	}
	say("the answer is incomplete:\n  " + strings.Join(lines, "\n  "))
	return exitStatus(exitIncomplete)
}
