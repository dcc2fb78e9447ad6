package jobs

import (
	"testing"

	"github.com/paddock-sandbox/paddock/internal/app/admit/dryrun"
	"github.com/paddock-sandbox/paddock/policy"
)

func TestPoliciesGiveTheVerdictsOfTheirCases(t *testing.T) {
	for cases, path := range map[string]string{
		"coding-cases.hcl": "coding-policy.hcl", "eval-cases.hcl": "eval-policy.hcl", "teams-cases.hcl": "teams",
	} {
		rules, err := policy.Load(path)
		if err != nil {
			t.Fatal(err)
		}
		results, err := dryrun.RunCases(rules, cases)
		if err != nil {
			t.Fatal(err)
		}
		for _, r := range results {
			if r.Failures != nil {
				t.Errorf("%s: %s: %q", cases, r.Name, r.Failures)
			}
		}
	}
}
