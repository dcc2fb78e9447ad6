package export

import (
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const alertRules = "../../../jobs/alerts.yml"

func TestAlertsFireWhenTheyShould(t *testing.T) {
	promtool := testenv.NeedProgram(t, "promtool")
	for _, args := range [][]string{{"check", "rules", alertRules}, {"test", "rules", "testdata/alerts_test.yml"}} {
		must(os.ReadFile(args[2])) // so that Go runs the test again once the file has changed
		if output, err := exec.CommandContext(t.Context(), promtool, args...).CombinedOutput(); err != nil {
			t.Errorf("promtool %q: %v\n%s", args, err, output)
		}
	}
}

func TestAlertsSelectSeriesThatAreExported(t *testing.T) {
	m := NewMetrics()
	for _, outcome := range []record.Outcome{record.Lost, record.StartFailed} {
		m.countResult("team", record.Result{Outcome: outcome})
	}
	must(0, m.Deliver(t.Context(), finished(t,
		record.Event{Type: record.TypeTripwire}, record.Event{Type: record.TypeLost},
		record.Event{Type: record.TypeNet, Verdict: record.Deny, Code: plan.DenySharedBudget},
		record.Event{Type: record.TypeNet, Verdict: record.Deny, Code: plan.DenyBatchBudget},
	), new(record.Cursor), true))
	scrape := httptest.NewRecorder()
	m.Serve(scrape, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/metrics", nil), 1, retention.Stats{
		Pending: map[string]int{"s3": 1}, Full: map[string]bool{"team": true},
	})

	selectors := regexp.MustCompile(`(paddock_\w+)(?:\{(\w+)=~?"([^"]+)"\})?`).FindAllStringSubmatch(string(must(os.ReadFile(alertRules))), -1)
	for _, s := range selectors {
		for _, value := range regexp.MustCompile(`\|`).Split(s[3], -1) {
			series := `(?m)^` + s[1] + `\{`
			if value != "" {
				series += `.*\b` + s[2] + `="` + value + `"`
			}
			if !regexp.MustCompile(series).Match(scrape.Body.Bytes()) {
				t.Errorf("no series of a node matches %s", series)
			}
		}
	}
	if len(selectors) == 0 {
		t.Error("the rules select nothing")
	}
}
