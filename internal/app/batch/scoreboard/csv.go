package scoreboard

import (
	"encoding/csv"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// maxLabelColumns keeps a table narrow enough to open.
const maxLabelColumns = 1000

// WriteCSV writes a row for each result, with a column for each label.
func (b *Board) WriteCSV(w io.Writer) error {
	names := map[string]bool{}
	for l := range b.labels {
		names[l.Name] = true
	}
	if len(names) > maxLabelColumns {
		return fmt.Errorf("the results have %d different labels, and a table takes at most %d", len(names), maxLabelColumns)
	}
	labels := slices.Sorted(maps.Keys(names))
	header := []string{
		"id", "trial", "status", "outcome", "exit_code", "score", "seed", "attempts", "started_at", "duration_s", "cpu_s", "peak_memory_bytes",
		"input_tokens", "output_tokens", "node", "baseline", "baseline_digest", "denied_hosts", "message", "record", "flags", "verified", "counted_score",
		"verification",
	}
	for _, name := range labels {
		header = append(header, text("label."+name))
	}

	table := csv.NewWriter(w)
	_ = table.Write(header) // table.Error reports any error
	for _, r := range b.Results {
		var score, counted, started string
		if r.Score != nil {
			score = strconv.FormatFloat(*r.Score, 'g', -1, 64)
		}
		if value, counts := b.scoreOf(r); counts {
			counted = strconv.FormatFloat(value, 'g', -1, 64)
		}
		if !r.StartedAt.IsZero() {
			started = r.StartedAt.Format(time.RFC3339)
		}
		cells := []string{
			text(r.ID), fmt.Sprint(r.Trial), text(r.Status), text(r.Outcome), fmt.Sprint(r.ExitCode), score, fmt.Sprint(r.Seed), fmt.Sprint(r.Attempts),
			started, fmt.Sprintf("%.3f", r.Duration.Seconds()), fmt.Sprintf("%.3f", r.Usage.CPU.Seconds()), fmt.Sprint(r.Usage.PeakMemory),
			fmt.Sprint(r.Tokens.Input), fmt.Sprint(r.Tokens.Output), text(r.Node), text(r.Baseline), text(r.BaselineDigest),
			text(strings.Join(slices.Sorted(maps.Keys(r.Denied)), " ")), text(r.Message), text(r.Record),
			text(strings.Join(r.Flags, " ")), fmt.Sprint(r.Record != "" && r.Status != batch.Tampered && !r.Unverified), counted,
			text(r.Verification),
		}
		for _, name := range labels {
			cells = append(cells, text(r.Labels[name]))
		}
		_ = table.Write(cells)
	}
	table.Flush()
	return table.Error()
}

// A spreadsheet that splits at semicolons starts a cell after one, whatever the quotes say.
var afterSemicolon = strings.NewReplacer(";=", ";'=", ";+", ";'+", ";-", ";'-", ";@", ";'@")

// text returns a cell that a spreadsheet will not take for a formula.
func text[T ~string](s T) string {
	cell := afterSemicolon.Replace(printable.String(string(s)))
	if strings.IndexAny(strings.TrimSpace(cell), "=+-@") == 0 {
		return "'" + cell
	}
	return cell
}
