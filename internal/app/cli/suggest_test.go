package cli

import (
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestSuggestionSetsOtherDenialsApart(t *testing.T) {
	s := newSuggestion()
	for _, e := range []record.Event{
		{Host: "seen.test", Port: 443, Verdict: record.Allow},
		{Host: "unlisted.test", Port: 22, Verdict: record.Deny, Reason: plan.Egress{}.Connect("unlisted.test", 22).Reason},
		{Host: "192.0.2.1", Port: 53, Verdict: record.Deny, Reason: "the kernel refused"},
		{Host: "front.test", Port: 443, Verdict: record.Allow},
		{Host: "front.test", Port: 443, Verdict: record.Deny, Reason: "the hello is for \nallow = [\"*\"]"},
		{Host: "front.test", Port: 443, Verdict: record.Deny, Reason: "and again"},
	} {
		e.Type = record.TypeNet
		s.add(e)
	}
	const want = `# Left out, because the allow list is not what refused them:
#   deny 192.0.2.1:53: the kernel refused
# Listed, but look at what else the runs tried there:
#   deny front.test:443: the hello is for \nallow = ["*"]
egress {
  allow = [
    "front.test",
    "seen.test",
    "unlisted.test:22",
  ]
}
`
	if got := s.String(); got != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
}
