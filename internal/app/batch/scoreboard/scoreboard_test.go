package scoreboard

import (
	"encoding/csv"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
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

func boardOf(t *testing.T, results ...batch.Result) *Board {
	t.Helper()
	path := t.TempDir()
	dir, err := batch.OpenDir(path, nil, len(results)+1)
	must(t, err)
	must(t, dir.Close())
	var lines strings.Builder
	for i, r := range results {
		r.Version, r.Trial = 1, i+1
		must(t, json.NewEncoder(&lines).Encode(r))
	}
	must(t, os.WriteFile(filepath.Join(path, batch.ResultsFile), []byte(lines.String()), 0o600))
	board, err := Read(path)
	must(t, err)
	return board
}

func TestPassAt(t *testing.T) {
	var results []batch.Result
	for id, marks := range map[string]string{"half": "PPFFE", "never": "FFFF", "once": "P"} {
		for _, mark := range marks {
			results = append(results, batch.Result{ID: id, Status: map[rune]batch.Status{'P': batch.Passed, 'F': batch.Failed, 'E': batch.Errored}[mark]})
		}
	}
	board := boardOf(t, results...)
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
	board := boardOf(t,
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
