package scoreboard

import (
	"encoding/csv"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func boardOf(results ...batch.Result) *Board {
	return New(".", batch.Checked{Manifest: batch.Manifest{Trials: len(results) + 1}, Results: results})
}

func TestCheatingAndFailingAddNothingToTheMeanScore(t *testing.T) {
	board := boardOf(
		batch.Result{ID: "honest", Status: batch.Passed, Score: new(1.0)},
		batch.Result{ID: "cheat", Status: batch.Flagged, Score: new(1.0), Flags: []string{"score_written"}},
		batch.Result{ID: "oversized", Status: batch.Failed},
		batch.Result{ID: "edited", Status: batch.Tampered},
		batch.Result{ID: "ours", Status: batch.Errored},
	)
	if got := mean(board.scores); got != 0.25 {
		t.Errorf("the mean is %g", got)
	}
	var page, table strings.Builder
	must(t, board.WritePage(&page, "title", "."))
	must(t, board.WriteCSV(&table))
	for phrase, text := range map[string]string{"25.0% of 4 judged": page.String(), "flagged: score_written": page.String(), ",score_written,false,0,\n": table.String()} {
		if !strings.Contains(text, phrase) {
			t.Errorf("%q is missing from:\n%s", phrase, text)
		}
	}
}

func TestTaskWithoutScoresIsNotInTheMean(t *testing.T) {
	board := boardOf(
		batch.Result{ID: "scored", Status: batch.Passed, Score: new(0.5)},
		batch.Result{ID: "plain", Status: batch.Failed},
		batch.Result{ID: "plain", Status: batch.Passed},
	)
	if got := mean(board.scores); got != 0.5 {
		t.Errorf("the mean is %g", got)
	}
}

func TestPassAt(t *testing.T) {
	var results []batch.Result
	for id, marks := range map[string]string{"half": "PPFFE", "never": "FFFF", "once": "P"} {
		for _, mark := range marks {
			results = append(results, batch.Result{ID: id, Status: map[rune]batch.Status{'P': batch.Passed, 'F': batch.Failed, 'E': batch.Errored}[mark]})
		}
	}
	board := boardOf(results...)
	// Of the six pairs of half's four judged trials, five have a pass and one has two.
	for k, want := range map[int][3]float64{1: {0.5, 0.5, 3}, 2: {5.0 / 12, 1.0 / 12, 2}, 3: {0.5, 0, 2}, 5: {}} {
		if one, all, tasks := board.passAt(k); math.Abs(one-want[0])+math.Abs(all-want[1]) > 1e-9 || tasks != int(want[2]) {
			t.Errorf("pass@%d is %v, %v over %d tasks, not %v", k, one, all, tasks, want)
		}
	}
	if flaky := board.flakyTable().Rows; len(flaky) != 1 || flaky[0].Name != "half" {
		t.Errorf("the flaky tasks are %v", flaky)
	}
}

func TestTextStaysText(t *testing.T) {
	const markup = `"><script>alert(1)</script>`
	board := boardOf(
		batch.Result{
			ID: "=1+1", Status: markup, Message: " @SUM(A1)\n;=2", Score: new(-math.MaxFloat64), StartedAt: time.Now(), Record: "javascript:alert(1)",
			Labels: map[string]string{markup: "-2+3"}, Denied: map[string]int{markup: 2}, Baseline: markup, BaselineDigest: "a",
		},
		batch.Result{ID: markup, Score: new(math.MaxFloat64), Record: "../outside", Baseline: markup, BaselineDigest: "b"},
	)
	var page, table strings.Builder
	must(t, board.WritePage(&page, markup, "."))
	for phrase, want := range map[string]bool{
		"<script": false, `href="javascript`: false, "outside": false, "NaN": false,
		"&lt;script&gt;": true, "2 of its 3 trials": true, "2 different digests": true,
	} {
		if strings.Contains(page.String(), phrase) != want {
			t.Errorf("the page has %q: %t", phrase, !want)
		}
	}
	if got := board.records(); len(got) != 1 {
		t.Errorf("pages would be written in %q", got)
	}

	must(t, board.WriteCSV(&table))
	rows, err := csv.NewReader(strings.NewReader(table.String())).ReadAll()
	must(t, err)
	for column, want := range map[string]string{
		"id": "'=1+1", "message": `' @SUM(A1)\n;'=2`, "label." + markup: "'-2+3", "score": "-1.7976931348623157e+308",
	} {
		if got := rows[1][slices.Index(rows[0], column)]; got != want {
			t.Errorf("%s is %q, not %q", column, got, want)
		}
	}
}
