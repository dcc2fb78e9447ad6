package report

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestAnEmptyAuditIsExplained(t *testing.T) {
	for level, want := range map[plan.AuditLevel]bool{plan.AuditOff: true, plan.AuditStandard: false} {
		result := record.Result{Plan: plan.Plan{Audit: plan.Audit{Level: level}}}
		var page strings.Builder
		if err := new(Report).Write(&page, "run", record.Finding{Condition: record.Intact, Result: &result}); err != nil {
			t.Fatal(err)
		}
		if got := strings.Contains(page.String(), "audit was off"); got != want {
			t.Errorf("at level %s, the page says that the audit was off: %t", level, got)
		}
	}
}
