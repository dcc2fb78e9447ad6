package suggest

import (
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestSuggestionSetsOtherDenialsApart(t *testing.T) {
	s := NewEgress()
	for _, e := range []record.Event{
		{Host: "seen.test", Port: 443, Verdict: record.Allow},
		{Host: "unlisted.test", Port: 22, Verdict: record.Deny, Code: plan.DenyNotAllowed, Reason: "in any words"},
		{Host: "192.0.2.1", Port: 53, Verdict: record.Deny, Reason: "the kernel refused"},
		{Host: "front.test", Port: 443, Verdict: record.Allow},
		{Host: "front.test", Port: 443, Verdict: record.Deny, Reason: "the hello is for \nallow = [\"*\"]"},
		{Host: "front.test", Port: 443, Verdict: record.Deny, Reason: "and again"},
	} {
		e.Type = record.TypeNet
		s.Add(e)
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

func TestRecordsWithoutCodesGiveTheSameSuggestion(t *testing.T) {
	dir := t.TempDir()
	log, err := record.OpenLog(dir)
	if err != nil {
		t.Fatal(err)
	}
	for _, e := range []record.Event{
		{Host: "a.test", Port: 443, Reason: "a.test:443 is not in the allow list; pass --allow a.test"},
		{Host: "b.test", Port: 22, Reason: `b.test:22 is not in the allow list: "b.test" does not cover port 22; pass --allow b.test:22`},
		{Host: "2001:db8::1", Port: 22, Reason: "[2001:db8::1]:22 is not in the allow list; pass --allow [2001:db8::1]:22"},
		{Host: "c.test", Port: 443, Reason: `the request is for "c.test:443 is not in the allow list"`},
		// An event that has a code is taken at its code.
		{Host: "d.test", Port: 443, Code: plan.DenyProtocol, Reason: "d.test:443 is not in the allow list"},
	} {
		e.Type, e.Verdict = record.TypeNet, record.Deny
		log.Add(e)
	}
	if err := log.End(new(record.Result)); err != nil {
		t.Fatal(err)
	}
	s := NewEgress()
	if _, err := record.Read(dir, s.Add); err != nil {
		t.Fatal(err)
	}
	const want = `# Left out, because the allow list is not what refused them:
#   deny c.test:443: the request is for "c.test:443 is not in the allow list"
#   deny d.test:443: d.test:443 is not in the allow list
egress {
  allow = [
    "[2001:db8::1]:22",
    "a.test",
    "b.test:22",
  ]
}
`
	if got := s.String(); got != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
}
