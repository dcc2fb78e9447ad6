package cli

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// batchProgress shows a batch on standard error: as a bar on a terminal, and
// otherwise as a line now and then.
type batchProgress struct {
	pullProgress
	lastDone int
}

func (p *batchProgress) show(t batch.Counts) {
	const lineEvery, lineAtLeastEvery, barWidth = 5 * time.Second, time.Minute, 24
	line := progressLine(t)
	width, _, err := term.GetSize(int(os.Stderr.Fd()))
	switch quiet := t.Elapsed - p.lastLine; {
	case err == nil:
		if width == 0 || width > len(line)+barWidth {
			full := barWidth * t.Done() / t.Total
			line = strings.Repeat("█", full) + strings.Repeat("░", barWidth-full) + " " + line
		}
		if runes := []rune(line); width > 0 && len(runes) >= width {
			line = string(runes[:width-1])
		}
		fmt.Fprintf(os.Stderr, "\r%s\x1b[K", line)
		p.onScreen = true
	case quiet >= lineAtLeastEvery || quiet >= lineEvery && t.Done() != p.lastDone:
		p.lastLine, p.lastDone = t.Elapsed, t.Done()
		say(line)
	}
}

func (p *batchProgress) say(news string) {
	p.clear()
	say(news)
}

func progressLine(t batch.Counts) string {
	line := fmt.Sprintf("%d/%d", t.Done(), t.Total)
	if rate := t.Rate(); rate > 0 {
		left := time.Duration(float64(t.Total-t.Done()) / rate * float64(time.Second))
		line += fmt.Sprintf(", %s, ETA %s", perTime(rate), left.Round(time.Second))
	}
	return fmt.Sprintf("%s, %s, %d running", line, statuses(t), t.Running)
}

func statuses(t batch.Counts) string {
	text := fmt.Sprintf("%d passed, %d failed", t.Passed, t.Failed)
	if t.Errors > 0 {
		text += fmt.Sprintf(", %d in error", t.Errors)
	}
	return text
}

func perTime(perSecond float64) string {
	switch {
	case perSecond >= 1:
		return fmt.Sprintf("%.1f/s", perSecond)
	case perSecond*60 >= 1:
		return fmt.Sprintf("%.1f/min", perSecond*60)
	}
	return fmt.Sprintf("%.1f/h", perSecond*3600)
}

func writeSummary(w io.Writer, t batch.Counts, dir string) {
	row := func(name, format string, args ...any) {
		fmt.Fprintf(w, "%-10s %s\n", name, printable.String(fmt.Sprintf(format, args...)))
	}
	row("Trials", "%d of %d: %s", t.Done(), t.Total, statuses(t))
	if judged := t.Passed + t.Failed; judged > 0 {
		row("Pass rate", "%.1f%%", 100*float64(t.Passed)/float64(judged))
	}
	if ran := t.Done() - t.Earlier; ran > 0 {
		row("This run", "%d in %s, %s", ran, record.FormatDuration(t.Elapsed), perTime(t.Rate()))
	}
	if t.Retries > 0 {
		row("Retries", "%d, after failures of the infrastructure", t.Retries)
	}
	if t.Tokens > 0 {
		row("Tokens", "%d", t.Tokens)
	}
	row("Results", "%s; for a page, run: paddock report %s", filepath.Join(dir, batch.ResultsFile), dir)
}
