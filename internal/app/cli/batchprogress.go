package cli

import (
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// batchProgress shows a batch on standard error: as a bar on a terminal, and
// otherwise as a line now and then.
type batchProgress struct {
	statusLine
	lastLine time.Duration // into the run
	lastDone int
}

func (p *batchProgress) show(c batch.Counts) {
	const lineEvery, lineAtLeastEvery, barWidth = 5 * time.Second, time.Minute, 24
	line := progressLine(c)
	width, onTerminal := p.width()
	switch quiet := c.Elapsed - p.lastLine; {
	case onTerminal:
		if width == 0 || width > len(line)+barWidth {
			full := barWidth * c.Done() / c.Total
			line = strings.Repeat("█", full) + strings.Repeat("░", barWidth-full) + " " + line
		}
		p.draw(line, width)
	case quiet >= lineAtLeastEvery || quiet >= lineEvery && c.Done() != p.lastDone:
		p.lastLine, p.lastDone = c.Elapsed, c.Done()
		say(line)
	}
}

func progressLine(c batch.Counts) string {
	line := fmt.Sprintf("%d/%d", c.Done(), c.Total)
	if rate := c.Rate(); rate > 0 {
		left := time.Duration(float64(c.Total-c.Done()) / rate * float64(time.Second))
		line += fmt.Sprintf(", %s, ETA %s", formatRate(rate), left.Round(time.Second))
	}
	return fmt.Sprintf("%s, %s, %d running", line, statuses(c), c.Running)
}

func statuses(c batch.Counts) string {
	text := fmt.Sprintf("%d passed, %d failed", c.Passed, c.Failed)
	if c.Flagged > 0 {
		text += fmt.Sprintf(", %d flagged", c.Flagged)
	}
	if c.Errors > 0 {
		text += fmt.Sprintf(", %d in error", c.Errors)
	}
	return text
}

func formatRate(perSecond float64) string {
	switch {
	case perSecond >= 1:
		return fmt.Sprintf("%.1f/s", perSecond)
	case perSecond*60 >= 1:
		return fmt.Sprintf("%.1f/min", perSecond*60)
	}
	return fmt.Sprintf("%.1f/h", perSecond*3600)
}

func writeSummary(w io.Writer, c batch.Summary, dir string) {
	row := func(name, format string, args ...any) {
		fmt.Fprintf(w, "%-10s %s\n", name, printable.String(fmt.Sprintf(format, args...)))
	}
	row("Trials", "%d of %d: %s", c.Done(), c.Total, statuses(c.Counts))
	row("Pass rate", "%s", c.PassRate)
	if ran := c.Done() - c.Earlier; ran > 0 {
		row("This run", "%d in %s, %s", ran, record.FormatDuration(c.Elapsed), formatRate(c.Rate()))
	}
	if c.Retries > 0 {
		row("Retries", "%d, after failures of the infrastructure", c.Retries)
	}
	if c.Tokens > 0 {
		row("Tokens", "%d", c.Tokens)
	}
	row("Results", "%s; for a page, run: paddock report %s", filepath.Join(dir, batch.ResultsFile), printable.Word(dir))
}
